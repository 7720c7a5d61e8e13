"""Renders an evaluation's results as one HTML page."""

from typing import Any

import numpy as np

from dejavox import pages

_PLOTTED = ("padding", "decoy", "speed", "reverberation", "noise", "paired heavy mix")


def render(results: dict[str, Any]) -> str:
    plots = {}
    if "attacks" in results or "disguises" in results:
        plots["detection"] = _detection(results)
    if "break_ins" in results:
        plots["break_ins"] = _break_ins(results)
    if "similarity" in results:
        plots["similarity"] = _similarity(results)
    return pages.render("report.html", r=results, plots=plots, oneshot=results.get("oneshot"))


def _detection(results: dict[str, Any]) -> str:
    """Plot the share of attacks caught by each query number, over all sets."""
    panels: dict[str, dict[str, list[dict[str, Any]]]] = {}
    for row in results.get("attacks", ()):
        panels.setdefault("Plain attacks, rotating accounts", {}).setdefault(
            row["attack"], []
        ).append(row)
    for row in results.get("disguises", ()):
        if row["scenario"] in _PLOTTED and not row["rotating"]:
            panels.setdefault("Disguised FakeBob, one account", {}).setdefault(
                row["scenario"], []
            ).append(row)
    figure = pages.new_figure(height=3.8)
    numbers = np.arange(1, results["disguised_queries"] + 1)
    for axes, (title, lines) in zip(
        figure.subplots(1, len(panels), squeeze=False)[0], panels.items(), strict=True
    ):
        for colour, (label, rows) in enumerate(lines.items()):
            for profile, style in (("default", "-"), ("paper", ":")):
                strides = np.array(
                    [s or np.inf for r in rows for s in r["detectors"][profile]["strides"]]
                )
                caught = 100 * (strides[:, None] <= numbers).mean(axis=0)
                shown = label if profile == "default" else None
                axes.step(numbers, caught, style, where="post", color=f"C{colour}", label=shown)
        axes.set(title=title, xlabel="query number", ylabel="attacks caught, %", ylim=(-2, 102))
        axes.legend(fontsize=8, loc="center right")
    return pages.image(figure)


def _break_ins(results: dict[str, Any]) -> str:
    """Plot the shares of each attacker's runs that were accepted and paged, by query number."""
    rows, numbers = results["break_ins"], np.arange(1, results["size"]["budget"] + 1)
    figure = pages.new_figure(height=1.9 * len(rows[::2]))
    panels = figure.subplots(len(rows[::2]), 2, sharex=True, sharey=True, squeeze=False).ravel()
    for axes, row in zip(panels, rows, strict=False):
        accepted, flagged, paged = (
            np.array([at or np.inf for at in row[key]])
            for key in ("accepted_at", "flagged_at", "paged_at")
        )
        for label, at in (
            ("flagged", flagged),
            ("paged", paged),
            ("accepted", accepted),
            ("accepted before any page", np.where(accepted < paged, accepted, np.inf)),
        ):
            share = 100 * (at[:, None] <= numbers).mean(axis=0)
            axes.step(numbers, share, where="post", label=label)
        axes.set(title=row["attacker"], xscale="log", ylim=(-2, 102))
    panels[0].legend(fontsize=8)
    figure.supxlabel("query number")
    figure.supylabel("attacks, %")
    return pages.image(figure)


def _similarity(results: dict[str, Any]) -> str:
    rules, figure = results["rules"], pages.new_figure()
    panels = (
        (
            "default",
            "strength (higher is closer)",
            (rules["close_score"], rules["match_score"]),
        ),
        ("paper", "FastDTW distance (lower is closer)", (rules["paper_distance"],)),
    )
    for axes, (profile, measure, marks) in zip(figure.subplots(1, 2), panels, strict=True):
        groups = {
            label: values for label, values in results["similarity"][profile].items() if values
        }
        edges = np.geomspace(10, 4000, 40) if profile == "default" else np.geomspace(0.05, 20, 40)
        for label, values in groups.items():
            share = np.full(len(values), 100 / len(values))
            axes.hist(
                np.clip(values, edges[0], edges[-1]),
                edges,
                weights=share,
                alpha=0.55,
                label=f"{label} ({len(values)})",
            )
        for mark in marks:
            axes.axvline(mark, color="black", linestyle="--", linewidth=1)
        axes.set(title=profile, xlabel=measure, ylabel="pairs, %", xscale="log")
        axes.legend(fontsize=8)
    return pages.image(figure)
