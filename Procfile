release: taskflow migrate
web: taskflow serve
worker: dramatiq workers.main
beat: periodiq beat.main
