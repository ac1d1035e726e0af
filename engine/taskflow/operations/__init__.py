"""What operators read of runs, and do to them. Commands, pages and routes each call one function here."""
