"""The values in plan and sweep configs are what their writers meant."""

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from vlmprune import FastV, VLMPruneError, VLMPruneWarning
from vlmprune.apps.evaluate.sweep.settings import Sweep
from vlmprune.plan.config import read_settings
from vlmprune.plan.plan import make_plan


@pytest.fixture(scope="module")
def write(tmp_path_factory):
    path = tmp_path_factory.mktemp("config") / "a.yaml"

    def write(text, encoding="utf-8"):
        path.write_bytes(text.encode(encoding))
        return path

    return write


@pytest.mark.parametrize(
    ("line", "options"),
    [
        *[(f"k: {x}", {"k": 2}) for x in ('"2"', "' 2 '", "+2", "02", "0x2", "|\n  2")],
        *[(f"k: {x}", {"k": 10}) for x in ("010", '"010"', "1_0")],
        ("k: 09", {"k": 9}),
        *[(f"keep: {x}", {"keep": 0.25}) for x in ('"0.25"', ".25", "25e-2", "'25%'", "25 %")],
        ("keep: 064", {"keep": 64}),
        ("keep: !!float 1", {"keep": 1.0}),
        ("keep: null", {}),
    ],
)
def test_a_number_is_read_as_written(write, line, options):
    assert make_plan(None, write(f'version: "1"\nmethod: fastv\n{line}'), {}).tokens == FastV(**options)


@pytest.mark.parametrize("value", ["1:4", "0:0.5", "1/4", "0,5", "2024-01-01", "=", "1"])
def test_what_is_no_amount_is_refused_as_it_was_written(write, value):
    with pytest.raises(VLMPruneError, match=f"a.yaml: keep.*{value}"):
        make_plan(None, write(f"method: fastv\nkeep: {value}"), {})


def test_a_sweeps_numbers_are_read_at_every_depth_and_its_texts_stay(write):
    text = """
        model: 1.10
        tasks:
          - {task: needle, name: &n 010, instruction: no, limit: "010", seed: *n}
          - {task: scans, name: "2", instruction: 12:30}
        methods: [{method: fastv, <<: {k: "2"}}]
        budgets: ["0.5", 064, 25%]
        options: {sinks: 010, pooling: off}
        frames: '4'
    """
    sweep = Sweep.build(write(text), {}, "model")
    assert [(x.name, x.instruction, x.limit, x.seed) for x in sweep.tasks] == [
        ("010", "no", 10, 10),
        ("2", "12:30", None, None),
    ]
    assert (sweep.model, sweep.budgets, sweep.frames) == ("1.10", (0.5, 64, 0.25), 4)
    assert (sweep.methods, sweep.options) == (({"method": "fastv", "k": 2},), {"sinks": 10, "pooling": False})


@given(
    st.text("0189.:-+_exno~ é\t\n'#", max_size=6) | st.sampled_from(["1e3", "09", "null", "yes", "0x1"]),
    st.integers() | st.floats(allow_nan=False, allow_infinity=False) | st.sampled_from([None, False, "25%"]),
)
def test_what_is_dumped_reads_back_the_same(write, text, value):
    settings = {"tasks": [text, {"name": text, "limit": value}], "model": text, "keep": value}
    path = write(yaml.safe_dump(settings, sort_keys=False, allow_unicode=True, default_flow_style=None))
    assert repr(read_settings(path, 1, ["tasks"])) == repr(settings)


def test_a_tab_among_spaces_is_named(write):
    with pytest.raises(VLMPruneError, match=r"line 3.*not tabs"):
        read_settings(write("tasks:\n  - pope\n\t- task: scans"), 1, ["tasks"])


def test_a_guessed_encoding_is_named_where_it_matters(write):
    assert read_settings(write("# Что это за файл?\nk: 2", "cp1251"), 1, []) == {"k": 2}
    with pytest.warns(VLMPruneWarning, match="a.yaml .* windows-1251.*save it as UTF-8"):
        assert read_settings(write("name: Ответьте кратко", "cp1251"), 1, []) == {"name": "Ответьте кратко"}
