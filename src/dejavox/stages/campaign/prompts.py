"""Learns each tenant's prompts from the matches in which they are heard.

When two queries first share a sound it is a candidate. Once it has been heard at enough accounts it
is known, and is reported in a finding of its own.
"""

import msgspec

from dejavox.rules import Rules
from dejavox.stages.campaign.classify import Classification
from dejavox.stages.campaign.findings import Findings
from dejavox.stages.campaign.ledger import Ledger
from dejavox.stages.campaign.notices import PromptNotice
from dejavox.stages.campaign.sounds import Sound
from dejavox.stages.outputs import Output
from dejavox.state import hashing
from dejavox.state.table import Table
from dejavox_schemas.internal import Link, Match, QueryInfo

_decoder = msgspec.msgpack.Decoder(Sound)


class Prompts:
    def __init__(self, table: Table, ledger: Ledger, findings: Findings, rules: Rules) -> None:
        self._table, self._ledger, self._findings, self._rules = table, ledger, findings, rules
        self.learnt = 0
        """How many prompts have become known since this object was made."""

    def of(self, tenant: str) -> list[Sound]:
        """Read a tenant's prompts, whether they are known or are only candidates."""
        return read(self._table, tenant)

    def add_match(self, match: Match, found: Classification, time_ms: int) -> list[Output]:
        """Count the two queries of a match towards each prompt that they share."""
        outputs: list[Output] = []
        queries, thresholds = (match.old, match.new), self._rules.thresholds
        for prompt in found.prompts:
            prompt = prompt.heard_in(queries, time_ms, self._rules, are_copies=found.are_copies)
            self._save(match.new.tenant, prompt)
            for query in queries:
                self._ledger.add_prompt_heard(query, prompt.id, is_copy=found.are_copies)
            notice = self._ledger.notice(PromptNotice, prompt.id, match.old)
            notice.description = prompt.description
            for query in queries:
                notice.tally.add(query)
            if prompt.is_known(thresholds):
                self.learnt += not notice.status.uid
                features = 2 * [prompt.signature] + 2 * [prompt.sketch]
                self._ledger.set_basis(notice, Match(Link.SIMILAR, *queries, *features))
                outputs += self._findings.update(notice, time_ms)
            else:
                self._ledger.save(notice)
        return outputs

    def probes_like(self, query: QueryInfo, time_ms: int) -> list[QueryInfo]:
        """Count a query's decision towards its prompts, and return the run that this puts it in."""
        heard, probes = self._ledger.prompts_heard(query), list[QueryInfo]()
        for prompt in self.of(query.tenant) if heard and query.accepted is not None else ():
            if prompt.id in heard:
                counted = prompt.heard_in(
                    [query], time_ms, self._rules, are_copies=heard[prompt.id]
                )
                if counted.decided != prompt.decided:
                    self._save(query.tenant, counted)
                if not heard[prompt.id]:
                    probes += counted.probes_like(query, self._rules.thresholds)
        return probes

    def _save(self, tenant: str, prompt: Sound) -> None:
        """Store a prompt. If the tenant has too many, old candidates are forgotten first."""
        group, thresholds = _group(tenant), self._rules.thresholds
        self._table.put(group, prompt.id.to_bytes(8), msgspec.msgpack.encode(prompt))
        if len(self._table.rows(group)) > thresholds.prompts_kept:
            by_worth = sorted(self.of(tenant), key=lambda p: (p.is_known(thresholds), p.heard_ms))
            self._table.put(group, by_worth[0].id.to_bytes(8), None)


def read(table: Table, tenant: str) -> list[Sound]:
    return [_decoder.decode(row) for _, row in sorted(table.rows(_group(tenant)).items())]


def _group(tenant: str) -> bytes:
    return hashing.digest("prompts", tenant)
