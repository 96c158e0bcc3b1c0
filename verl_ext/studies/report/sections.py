"""A comparison as titled paragraphs and tables of plain text, for every kind of report to set."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from math import comb
from typing import Any

from verl_ext.common.wording import count

_ABSENT = "–"
_COLUMNS = 4


@dataclass
class Section:
    title: str
    paragraphs: list[str] = field(default_factory=list)
    header: list[str] = field(default_factory=list)
    rows: list[list[str]] = field(default_factory=list)


def sections(result: Mapping[str, Any]) -> list[Section]:
    verdicts = [verdict["text"] for verdict in result["verdicts"]] or ["One arm has no rival."]
    if "problems" in result:
        return _of_evaluations(result, verdicts)
    made = [_differences(result), Section("Verdict", verdicts), _results(result), _accuracy(result)]
    if "ranking" in result:
        # These have a column for each arm.
        wide = len(result["arms"]) > _COLUMNS
        differences = Section(made[0].title, made[0].paragraphs) if wide else made[0]
        made = [differences, _ranking(result), made[1], *(() if wide else made[2:])]
    made += [_health(result), Section("Notes", result["notes"])]
    return [section for section in made if section.paragraphs or section.rows]


def _of_evaluations(result: Mapping[str, Any], verdicts: list[str]) -> list[Section]:
    baseline, *others = arms = result["arms"]
    settings = [
        [key, *map(_setting, by_arm.values())] for key, by_arm in result["config_differences"].items()
    ]
    rows = [
        [
            measure,
            *(f"{row['arms'][arm]:.3f}" for arm in arms),
            *(_paired(row["differences"][arm]) for arm in others),
        ]
        for measure, row in result["rows"].items()
    ]
    about = (
        f"Paired over {count(result['problems'], 'problem')}. The 95% intervals are for other such problems, "
        "and say nothing of another training seed."
    )
    return [
        Section("What differs", [] if settings else ["Nothing."], ["setting", *arms], settings),
        Section("Verdict", verdicts),
        Section(
            "Results",
            [about, *result["notes"]],
            ["", *arms, *(f"{arm} − {baseline}" for arm in others)],
            rows,
        ),
    ]


def _paired(gap: Mapping[str, Any]) -> str:
    return f"{gap['mean']:+.3f}" + ("" if gap["low"] is None else f" [{gap['low']:+.3f}, {gap['high']:+.3f}]")


def _differences(result: Mapping[str, Any]) -> Section:
    rows = [
        [key, *(" or ".join(map(_setting, values)) or "not known" for values in by_arm.values())]
        for key, by_arm in result["config_differences"].items()
    ]
    paragraphs = [f"Not matched: {reason}" for reason in result["unmatched"]]
    if not rows and not paragraphs:
        paragraphs = ["Nothing but seeds and names."]
    if seeds := result["seeds_with_different_first_rollouts"]:
        paragraphs.append(f"The arms' first rollouts differ for seed {', '.join(map(str, seeds))}.")
    return Section("What differs", paragraphs, ["setting", *result["arms"]], rows)


def _ranking(result: Mapping[str, Any]) -> Section:
    ranked = [entry for entry in result["ranking"] if entry["rank"]]
    rows = [
        [
            str(entry["rank"] or _ABSENT),
            entry["arm"],
            _value(entry if entry["rank"] else None),
            _gap(entry["against_best"]),
            *(f"{entry[key]} of {entry['runs']}" for key in ("collapsed", "stopped")),
        ]
        for entry in result["ranking"]
    ]
    paragraphs = []
    # Of two arms the verdict says it all.
    if len(ranked) > 2:
        level = sum(not entry["against_best"]["shown"] for entry in ranked[1:])
        lead = (
            f"{level} of the {len(ranked) - 1} others cannot be told from it"
            if level
            else "it is ahead of each of the others"
        )
        paragraphs = [
            f"{ranked[0]['arm']} comes first, and {lead}. The intervals are 95%, corrected for all "
            f"{count(comb(len(ranked), 2), 'pair')} of arms. "
            "The best of many reads too high: run it again on other seeds."
        ]
    label = result["rows"].get(result["primary"], {}).get("label", result["primary"])
    return Section(
        "Ranking", paragraphs, ["", "arm", label, "less the best", "collapsed", "stopped early"], rows
    )


def _results(result: Mapping[str, Any]) -> Section:
    baseline, *others = arms = result["arms"]
    header = ["", *(f"{arm} ({count(len(seeds), 'run')})" for arm, seeds in arms.items())]
    rows = [
        [
            row["label"] + (" (primary)" if key == result["primary"] else ""),
            *(_value(row["arms"].get(arm)) for arm in arms),
            *(_gap(row["differences"].get(arm)) for arm in others),
        ]
        for key, row in result["rows"].items()
    ]
    method = f"Means over seeds, to step {result['last_step']}. Medians and maxima are over all steps."
    if others:
        corrected = f", corrected for {len(others)} comparisons" if len(others) > 1 else ""
        method += f" Intervals are 95%{corrected}. Among this many rows, one may exclude 0 by chance."
    return Section("Results", [method], [*header, *(f"{arm} − {baseline}" for arm in others)], rows)


def _accuracy(result: Mapping[str, Any]) -> Section:
    curves = result["curves"]["validation accuracy"]
    bands = {arm: {point["step"]: point for point in points} for arm, points in curves.items()}

    def cell(point: Mapping[str, float] | None) -> str:
        if point is None:
            return _ABSENT
        spread = f" ({point['low']:.4g} to {point['high']:.4g})" if point["low"] < point["high"] else ""
        return f"{point['mean']:.4g}{spread}"

    steps = sorted({step for points in bands.values() for step in points})
    rows = [[str(step), *(cell(points.get(step)) for points in bands.values())] for step in steps]
    return Section("Validation accuracy by step", [], ["step", *bands], rows)


def _health(result: Mapping[str, Any]) -> Section:
    groups: dict[tuple[str, str], list[Mapping[str, Any]]] = {}
    for finding in result["health"]:
        groups.setdefault((finding["arm"], finding["kind"]), []).append(finding)
    rows = []
    for (arm, kind), found in groups.items():
        steps = [
            f"{one['step']} to {one['end'] or 'the end'}"
            + ("" if one["seed"] is None else f" (seed {one['seed']})")
            for one in found
        ]
        rows.append([arm, kind, ", ".join(steps), found[0]["detail"]])
    header = ["arm", "finding", "steps", "in the first"]
    return Section("Health", [] if rows else ["No findings."], header, rows)


def _setting(value: Any) -> str:
    return value if isinstance(value, str) else "not set" if value is None else json.dumps(value)


def _value(cell: Mapping[str, float] | None) -> str:
    if cell is None:
        return _ABSENT
    tail = f" (median {cell['median']:.4g}, max {cell['max']:.4g})" if "max" in cell else ""
    return f"{cell['mean']:.4g}{tail}"


def _gap(gap: Mapping[str, Any] | None) -> str:
    if gap is None:
        return _ABSENT
    return f"{gap['mean']:+.3g}" + ("" if gap["low"] is None else f" [{gap['low']:+.3g}, {gap['high']:+.3g}]")
