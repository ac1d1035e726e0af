import pytest

from taskflow.base.redaction import passwords_in, redact

#: What stands between « and » is the password.
LINES = r"""
PGPASSWORD=«hunter2» pg_dump app
export MYSQL_PWD=«'two words'»; mysqldump app
env DB_PASS=«"a \" b"» AWS_SECRET_ACCESS_KEY=«a/b+c» API_KEY=«x» backup
PGPASSWORD=«a\ b» pg_dump
sh -c 'PGPASSWORD=«hunter2» pg_dump app'
docker run -e "DB_PASSWORD=«two words»" image
docker run --env=DB_PASSWORD=«hunter2» image
job --password=«hunter2» --days 3
job --password «hunter2» --days 3
job --verbose --db-password «a&b;c» --api-token «'x y'»
job --password «-hunter2»
job --password «'never closed»
java -Ddb.password=«hunter2» -jar app.jar
keytool -storepass «hunter2» -list
mysqldump -u root -p«hunter2» app
mysql -p«123» app
mysql -p«'a b'» app
backup.sh -p«hunter2»
sshpass -p «hunter2» ssh -p 22 host
redis-cli -h cache -a «hunter2» save
sqlcmd -U sa -P «hunter2»
curl -u ana:«hunter2» https://example.com
curl -sSu 'ana:«two words»' https://example.com
curl --user=ana@example.com:«a:b» https://example.com
curl -H "Authorization: «Bearer abc»" -H 'X-Api-Key: «abc»' https://example.com
curl -d '{"user": "ana", "password": "«two words»"}' https://example.com
curl 'https://example.com/?a=1&token=«abc»'
openssl enc -in file -passin pass:«hunter2»
echo «hunter2» | docker login --password-stdin
psql "host=db password=«hunter2» dbname=app"
psql postgres://ana:«hunter2»@db/app
psql postgres://ana:«p@ss»@db/app
psql 'postgres://ana:«p/ss:w#r?d»@db:5432/app'
smtps://ana@example.com:«12/@»@mail
redis://:«hunter2»@cache/0 and redis://:«other»@cache/1
git clone https://«ghp_0123456789abcdefghij»@example.com/a.git
curl -u ana+ci@example.com:«hunter3» https://example.com
docker exec -u www-data:www-data web curl -u ana:«hunter2» localhost
docker exec web curl -u ana:«hunter2» localhost
fetch.sh -u ana:«hunter2»
cypher-shell -u neo4j -p «hunter4»
cqlsh -u ana -p «x» && rabbitmqadmin -u ana -p «x» list queues
mysql -e "select 1; select 2" -p«letters» app
sshpass -p «one» ssh host 'sshpass -p «two» ssh other'
psql "host=db password = «x»" -c "select 1"
psql -c "ALTER USER a PASSWORD '«x»'"
psql -c "create role a with password '«it''s»';"
mysql -e "CREATE USER a IDENTIFIED BY '«x y»'"
mysqladmin -u root password «x»
curl -s ana:«x»@host/path
http -a ana:«x» example.com
curl 'https://example.com/?key=«x»&page=2'
curl 'https://ana:«p@ss»@example.com/notify?to=ops@example.com'
SECRETKEY=«x» STRIPE_KEY=«x» DBPASS=«x» app --accesskey «x»
rsync -avu backup:/srv/a . && rsync -u backup:b .
docker exec -u www-data:www-data web ls && docker run --user app:staff image
curl http://localhost:8000/notify?to=ops@example.com http://localhost:8000/users/ops@example.com
psql postgres://db:5432/app?user=ana@example.com
ffmpeg -preset fast -pix_fmt yuv420p -profile:v high
terraform apply -parallelism=4 && app -profile
app --cache-key users --partition-key=eu --compass north
mongodump --db app && mkdir -p /b/x
mongodump --db app; mkdir -p /b/x
mongodump --archive | ssh -p 22 host
df -h .
tasks:remind --hours 4
mkdir -pv a && cp -pr a b && find . -path x -prune -perm 644 -print0
psql -p5432 --no-password app && ssh -p 22 host && docker run -p8080:80 -u 1000:1000 image
PGPASSWORD=$SECRET PGPASSFILE=/etc/pgpass pg_dump --password-file /etc/secret
PGPASSWORD="$(cat /etc/secret)" pg_dump
date -u +%H:%M && sort --key=2 && mysql -p app
curl http://localhost:3000/healthz && redis-cli -u redis://cache
""".strip().splitlines()


@pytest.mark.parametrize("marked", LINES)
def test_passwords_are_masked_and_nothing_else(marked):
    parts = marked.replace("»", "«").split("«")
    masked = "***".join(parts[::2])
    assert redact("".join(parts)) == masked
    for again in (masked, f"{masked} (2)", f"{masked!r} has skipped 4 slots.", f"They failed: {masked}, other."):
        assert redact(again) == again


def test_password_is_masked_where_a_program_prints_it_bare():
    assert redact("Wrong: two words.", passwords=passwords_in("PGPASSWORD='two words' pg_dump")) == "Wrong: ***."
