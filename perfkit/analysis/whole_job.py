"""All that a report says of the time outside an attempt's steady steps."""

from __future__ import annotations

from perfkit.analysis import goodput, startup, time_left
from perfkit.analysis.findings import out_of_memory, restarts, slow_start
from perfkit.analysis.findings.finding import Finding
from perfkit.analysis.step_times import StepTimes
from perfkit.core.errors import PerfKitError
from perfkit.core.guard import Guard


class WholeJob:
    def __init__(self, host: StepTimes, status: str) -> None:
        """`host` is on the host clock."""
        self.notes: list[str] = []
        self._host, self._status = host, status
        self._guard = Guard(lambda part, why: self.notes.append(f"Turned off {part}: {why}."))
        self._attempts = self._guard.run("goodput", self._read_attempts) or []
        self._left_s = 0.0 if status == "finished" else time_left.eta_s(host)
        knows_its_end = host.run.header.get("last_step") is not None
        self.eta_s = self._left_s if knows_its_end and status != "failed" else None
        self.goodput = goodput.describe(self._attempts)
        self.startup = startup.rows(host.run.ranks[0])
        self.warm_up_lines = startup.warm_up_rows(host)

    def _read_attempts(self) -> list[goodput.Attempt]:
        try:
            return goodput.job_of(self._host.run)
        except PerfKitError as error:
            self.notes.append(f"Goodput needs the earlier attempts, but {error}.")
            return []

    def with_findings(self, of_steps: list[Finding]) -> list[Finding]:
        """What ended the run comes first, and then what cost the most time."""
        run, guarded = self._host.run, self._guard.run
        fatal = guarded("the rule on a lack of memory", out_of_memory.find, run) or []
        hangs = [finding for finding in of_steps if finding.cause == "hang"]
        rest = [finding for finding in of_steps if finding.cause != "hang"]
        if fatal:  # It says what the growth came to.
            rest = [finding for finding in rest if finding.cause != "memory_growth"]
        ours = guarded("the rule on restarts", restarts.find, self._attempts) or []
        if self._left_s is not None and not fatal:
            job_s = (startup.startup_s(run.ranks[0]) or 0.0) + self._host.wall_s + self._left_s
            arguments = self._host, self.warm_up_lines, job_s
            ours += guarded("the rule on start-up", slow_start.find, *arguments) or []
        ranked = sorted([*rest, *ours], key=lambda each: -(each.lost_s or each.weight_s))
        return [*fatal, *hangs, *ranked]
