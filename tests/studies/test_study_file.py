import pytest

from verl_ext.errors import UsageError
from verl_ext.studies.file import read_study

STUDY = """\
seeds: 2
base:
  algorithm: grpo
  variables:
    TRAIN_FILE: 007 é.csv
  overrides:
    actor:
      lr: 1e-6
      +name: a, b=$c
      kl: no
      text: "12"
arms:
  first:
  second:
    overrides: [x=1]
scales:
  cpu:
    seeds: [5]
    overrides: {actor.lr: 0.5}
"""


def read(folder, text, scale="cluster", encoding="utf-8"):
    (folder / "study.yaml").write_text(text, encoding=encoding)
    return read_study(folder / "study.yaml", scale, ["TRAIN_FILE"])


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_values_mean_what_they_say(tmp_path, encoding):
    study = read(tmp_path, STUDY.replace("\n", "\r\n"), encoding=encoding)
    assert study.base.overrides == (
        "actor.lr=1e-06",
        '+actor.name="a, b=$c"',
        "actor.kl=false",
        'actor.text="12"',
    )
    assert (study.base.variables, study.seeds) == ({"TRAIN_FILE": "007 é.csv"}, [0, 1])
    assert [arm.overrides for arm in study.arms.values()] == [(), ("x=1",)]


def test_a_scale_comes_after_its_base_and_a_file_after_the_one_it_extends(tmp_path):
    (tmp_path / "parent.yaml").write_text(STUDY, encoding="utf-8")
    study = read(tmp_path, "extends: parent.yaml\nbase: {overrides: [y=2]}\narms: {third: }", "cpu")
    assert study.base.overrides[-2:] == ("actor.lr=0.5", "y=2")
    assert (study.seeds, list(study.arms)) == ([5], ["first", "second", "third"])


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("seeds: 2", "seed: 2", "line 1: key=seed is not known. Did you mean seeds"),
        ("seeds: 2", "seeds: [1, 1]", "line 1: seeds must be"),
        ("seeds: 2", "", "there are no seeds"),
        ("seeds: 2", "primary: luck", "line 1: primary=luck is not known"),
        ("seeds: 2", "format_version: 2\nnovelty: 1", "Upgrade"),
        ("seeds: 2", "extends: study.yaml", "in a circle"),
        ("  second:", "  first:", "line 14: first comes twice"),
        ("  second:", "  ../up:", "cannot be the name of an arm's folder"),
        ("  second:", "\tsecond:", "line 14: this is not YAML"),
        ("lr: 1e-6", "lr:", "line 8: one value is needed"),
        ("TRAIN_FILE", "TRAINFILE", "Did you mean TRAIN_FILE"),
        ("  algorithm: grpo\n", "", "the arm first has no algorithm"),
        (STUDY, "", "is empty"),
    ],
)
def test_refusals(tmp_path, old, new, message):
    with pytest.raises(UsageError, match=message):
        read(tmp_path, STUDY.replace(old, new))
