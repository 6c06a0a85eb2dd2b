"""What `exo doctor --json` says."""

import json
import subprocess

from support.nodes import EXO
from support.waiting import DEADLINE_SECONDS


class Report:
    def __init__(self, node, *flags, command=EXO):
        words = [*command, *node.flags, "doctor", "--json", *flags]
        result = subprocess.run(
            words, env=node.env, capture_output=True, text=True, timeout=5 * DEADLINE_SECONDS
        )
        assert result.stdout, result.stderr
        report = json.loads(result.stdout)
        self.checks = report["checks"]
        self.failed = [one["check"] for one in self.checks if one["status"] == "fail"]
        assert (result.returncode, report["ok"]) == ((1, False) if self.failed else (0, True))

    def says(self, check, status):
        """The details and remedies of those findings."""
        found = [one for one in self.checks if (one["check"], one["status"]) == (check, status)]
        assert found, self.checks
        return "\n".join(f"{one['detail']} => {one['remedy']}" for one in found)
