import os
from pathlib import Path

import pytest

from shared.env_file import env_file_problems
from shared.settings import settings
from taskflow.base.errors import BadInput
from tests.support.site import configure


def load(*lines, **variables):
    Path(".env").write_text("\n".join(lines))
    configure(HOME="/home/ana", **variables)
    return settings()


@pytest.mark.parametrize(
    "written", ["${HOME}/files", '"${HOME}/files"', "${NOT_SET:-/home/ana}/files", "${HOME:-/srv}/files", "${DATA}"]
)
def test_variable_is_expanded(written):
    assert load("DATA=${HOME}/files", f"STORAGE_URL={written}").storage_url == "/home/ana/files"


@pytest.mark.parametrize(
    "line",
    [
        "PGPASSFILE=${HOME}/.pgpass",
        "AWS_WEB_IDENTITY_TOKEN_FILE=${HOME}/t",
        "SECRETS_DIR=/mnt${HOME}",
        "TOKEN_URL=https://example.com${HOME}",
        "PASSENGER_ROOT=/mnt${HOME}",
        "SSH_KEY=${HOME}/.ssh/id",
    ],
)
def test_place_of_a_secret_is_no_password(line):
    load(line)
    name, _, value = line.partition("=")
    assert os.environ[name] == value.replace("${HOME}", "/home/ana")


def test_empty_variable_is_set_and_gives_way_to_a_default():
    load("SUFFIX=", "X=a${SUFFIX}", "Y=a${SUFFIX:-b}")
    assert (os.environ["X"], os.environ["Y"]) == ("a", "ab")


def test_variable_is_expanded_when_a_launcher_has_copied_the_line_as_it_stands():
    assert load("STORAGE_URL=${HOME}/files", STORAGE_URL="${HOME}/files").storage_url == "/home/ana/files"


def test_environment_wins_in_a_variable_and_over_a_line_that_cannot_be_expanded():
    loaded = load("HOME=/srv", "STORAGE_URL=${HOME}/files", "PORT=${NOT_SET}", PORT=4000)
    assert (loaded.storage_url, loaded.port) == ("/home/ana/files", 4000)


@pytest.mark.parametrize(
    "written",
    ["${NOT_SET}/files", "$HOME/files", "$NOT_SET/files", "${HOME:?no}", "$${HOME}", "${A:-${HOME}}", "'${HOME}/x'"],
)
def test_what_cannot_be_expanded_for_certain_is_refused_by_name(written):
    with pytest.raises(BadInput, match="STORAGE_URL"):
        load(f"STORAGE_URL={written}")


def test_refusal_counts_blank_lines():
    with pytest.raises(BadInput, match="line 4: PORT"):
        load("A=1", "", "", "PORT=${NOT_SET}")


def test_files_stored_under_the_unexpanded_name_are_not_left_behind():
    Path("${HOME}/files").mkdir(parents=True)
    with pytest.raises(BadInput, match=r"STORAGE_URL .* Move them"):
        load("STORAGE_URL=${HOME}/files")
    assert load("STORAGE_URL='${HOME}/files'").storage_url == str(Path("${HOME}/files").absolute())


@pytest.mark.parametrize("template", ["SHOP_PASSWORD={}", "SHOP_URL=https://me:{}@shop.example.com"])
class TestPassword:
    @pytest.mark.parametrize("password", ["pa$$word", "pa$HOME", "$2b$12$abc", "pa${ss", "word$"])
    def test_keeps_its_dollars(self, template, password):
        name, _, value = template.format(password).partition("=")
        load(f"{name}={value}")
        assert os.environ[name] == value

    @pytest.mark.parametrize("password", ["hunter${HOME}", "hunter${hunter}", "a${hunter:-2}", "${hunter}"])
    def test_that_looks_like_a_variable_is_refused_until_it_is_quoted(self, template, password):
        name, _, value = template.format(password).partition("=")
        with pytest.raises(BadInput, match=f"{name} .* single quotes") as refusal:
            load(f"{name}={value}")
        assert "hunter" not in str(refusal.value)
        load(f"export {name} = '{value}'")
        assert os.environ[name] == value

    def test_may_be_a_variable_as_a_whole(self, template):
        load("SHARED='se$cret'", line := template.format("${SHARED}"))
        name, _, value = line.partition("=")
        assert os.environ[name] == value.replace("${SHARED}", "se$cret")


def test_letters_that_the_locale_lacks_are_refused_by_name(site):
    Path(".env").write_text("MAIL_FROM=Zoë <zoe@example.com>", encoding="utf-8")
    result = site.run("taskflow", "migrate", LC_ALL="C", PYTHONUTF8=0, PYTHONCOERCECLOCALE=0)
    assert result.stderr.startswith("Error: MAIL_FROM in .env")


def test_env_file_that_others_can_read_is_a_problem():
    assert list(env_file_problems()) == []
    Path(".env").touch()
    Path(".env").chmod(0o644)
    [(problem, fix)] = env_file_problems()
    assert (".env" in problem, "chmod 600" in fix) == (True, True)
    Path(".env").chmod(0o600)
    assert list(env_file_problems()) == []
