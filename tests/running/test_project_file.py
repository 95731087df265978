"""pyproject.toml, as editors save it."""

import sys

import pytest

from gradblame.settings import Settings, project_settings

PROJECT = '# {}\r\n[tool.gradblame]\r\nstrict = true\r\nown = ["mine"]\r\n'


@pytest.mark.parametrize(
    ("comment", "encoding"),
    [
        ("설정", "utf-8"),
        ("설정", "utf-8-sig"),
        ("설정", "utf-16"),
        ("설정", "cp949"),
        ("表示", "cp932"),
        ("é", "cp1252"),
    ],
)
def test_any_encoding_gives_the_same_settings(tmp_path, comment, encoding):
    (tmp_path / "pyproject.toml").write_bytes(PROJECT.format(comment).encode(encoding))
    assert project_settings(tmp_path) == Settings(strict=True, own=("mine",))


def test_a_project_that_sets_nothing_needs_no_library(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "charset_normalizer", None)
    (tmp_path / "pyproject.toml").write_text('[project]\ndependencies = ["gradblame"]\n[tool.ruff]\n')
    assert project_settings(tmp_path) == Settings()


@pytest.mark.parametrize(
    "text",
    [
        "[ 'tool' . \"gradblame\" ]\nstrict = true",
        "tool.gradblame.strict = true",
        "[tool]\ngradblame = { strict = true }",
        "tool = { gradblame = { strict = true } }",
    ],
)
def test_the_table_may_be_spelt_in_any_way(tmp_path, text):
    (tmp_path / "pyproject.toml").write_text(text)
    assert project_settings(tmp_path) == Settings(strict=True)
