"""The body of `GET /fleet/status`. Lease ids and keys stay out of it."""

from typing import Any

from msgspec import to_builtins

from spectre_ray.controller.policy import MAX_GAMMA, Mode, Policy
from spectre_ray.router.eligibility import cannot_borrow, cannot_pair
from spectre_ray.router.outside import OUTSIDE
from spectre_ray.router.overrides import Overrides
from spectre_ray.router.registry import Registry
from spectre_ray.router.reports import Profile, Report
from spectre_ray.router.snapshot import Pair, Snapshot
from spectre_ray.worker.status import Borrowed


def fleet_status(registry: Registry, now: float) -> dict[str, Any]:
    reports = sorted(registry.reports.values(), key=lambda report: report.profile.id)
    absent, snapshot = registry.absent(), registry.snapshot(now)
    return {
        "replicas": [_replica(report, registry, snapshot, absent) for report in reports],
        "pairings": pairings_view(registry),
        "overrides": overrides_view(registry.overrides),
        "savings": registry.savings.view(now),
        "policy_faults": dict(registry.steering.faults),
        "decisions": [
            {
                "number": number,
                "age_s": now - at,
                "kind": kind,
                "subject": subject,
                "reason": reason,
            }
            for number, at, kind, subject, reason, _ in reversed(registry.journal.decisions)
        ],
    }


def pairings_view(registry: Registry) -> list[dict[str, Any]]:
    """Lists a pairing once its target holds the lease."""
    reasons = registry.placement.pairings
    return [
        _pairing(report, borrowed, reason)
        for _, report in sorted(registry.reports.items())
        for borrowed in report.status.borrowed
        if (reason := reasons.get(Pair(borrowed.lease.target, borrowed.lease.drafter)))
    ]


def overrides_view(overrides: Overrides) -> dict[str, Any]:
    return {
        "paused": overrides.paused,
        "paused_models": sorted(overrides.paused_models),
        "policies": to_builtins(overrides.policies),
        "cordoned": sorted(overrides.cordoned),
    }


def _replica(
    report: Report, registry: Registry, snapshot: Snapshot, absent: list[Profile]
) -> dict[str, Any]:
    profile, status = report.profile, report.status
    device = "emulated" if profile.is_emulated else "cpu" if profile.gpu is None else "cuda"
    view = {
        "id": profile.id,
        "model": profile.model,
        "pid": profile.pid,
        "node": profile.node,
        "device": device,
        "gpus": profile.gpu_share * (1 + len(profile.followers)) if profile.gpu else 0,
        "ranks": [
            {"node": node, "pid": pid}
            for node, pid in ((profile.node, profile.pid), *profile.followers)
        ],
        "fallbacks": status.fallbacks,
        "running": status.running,
        "waiting": status.waiting,
        "kv_blocks_used": status.kv_blocks_used,
        "kv_blocks": status.kv_blocks,
        "draft_sessions": status.draft_sessions,
        "max_model_len": profile.window,
        "policy": status.policy.value,
        "paused": registry.overrides.is_paused(profile.model),
        "gamma": _gamma(report),
        "verification": profile.borrowing.verification.value,
        "load": to_builtins(report.load),
        "totals": to_builtins(status.totals),
        "unpaired_reason": _unpaired_reason(report, registry, absent),
        "withheld_reason": snapshot.cannot_lend(profile.id, bool(status.lent)),
    }
    if profile.outside:
        view |= {"device": OUTSIDE, "gpus": profile.hardware.gpus, "pid": None, "ranks": []}
        view["withheld_reason"] = None
    return view


def _gamma(report: Report) -> int:
    """Under `auto`, the widest that a drafter's row may be."""
    return MAX_GAMMA if report.status.policy is Policy.AUTO else report.profile.borrowing.gamma


def _unpaired_reason(report: Report, registry: Registry, absent: list[Profile]) -> str | None:
    id_ = report.profile.id
    awaited = [pair.drafter for pair in registry.pairs_of(id_) if pair.target == id_]
    if awaited and not report.status.borrowed:
        return f"waiting for {awaited[0]} to open its channel"
    reason = registry.placement.unpaired.get(id_)
    if reason and not cannot_borrow(report.profile, registry.overrides):
        for drafter in absent:
            if not cannot_pair(report.profile, drafter):
                return f"{reason}; {drafter.model} could draft, but is asleep or starting"
    return reason


def _pairing(target: Report, borrowed: Borrowed, reason: str) -> dict[str, Any]:
    lease, status = borrowed.lease, target.status
    of_target = {
        "rollback_ratio": status.rollback_ratio,
        "r_star": status.r_star,
        "draft_length": status.draft_length,
        "speed_up": status.speed_up,
        "wait_share": status.waits.share,
    }
    return {
        "target": lease.target,
        "drafter": lease.drafter,
        "transport": lease.transport,
        "through_text": lease.through_text,
        "emulated": target.profile.is_emulated,
        "mode": (Mode.OFF if borrowed.off_reason else status.mode).value,
        "off_reason": borrowed.off_reason,
        "idle_s": borrowed.idle_s,
        "gamma": _gamma(target),
        "accepted_length": borrowed.accepted_length,
        "acceptance": borrowed.acceptance,
        "pass_s": status.pass_s,
        "draft_step_s": borrowed.draft_step_s,
        "sessions": borrowed.sessions,
        "breaker": borrowed.breaker.value,
        "breaker_cause": borrowed.breaker_cause,
        **(dict.fromkeys(of_target) if borrowed.idle_s is None else of_target),
        **to_builtins(borrowed.tally),
        "reason": reason,
    }
