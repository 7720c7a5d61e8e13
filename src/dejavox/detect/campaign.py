"""Stage 3: matches join queries into campaigns, whose findings open, rise and close."""

from dataclasses import dataclass, field

from dejavox.detect import background, chance, findings, hashing
from dejavox.detect.allowed import Allowed, Entry
from dejavox.detect.ledger import Campaign, Ledger
from dejavox.detect.rules import Rules
from dejavox.detect.tally import Tally
from dejavox.state.table import Table
from dejavox_schemas.finding import Finding, Kind
from dejavox_schemas.internal import Inspection, Link, Match, Sighting
from dejavox_schemas.public import Verdict

_CLOSED_PER_TICK = 1_000


@dataclass
class Published:
    findings: list[Finding] = field(default_factory=list)
    flagged: list[Verdict] = field(default_factory=list)
    allowed: list[str] = field(default_factory=list)
    """For each query that the allow-list spared, the entry's name."""


class Campaigns:
    """One step or more of the stage. What they lead to collects in `out`.

    A second delivery of any record changes nothing.
    """

    def __init__(
        self,
        table: Table,
        rules: Rules,
        allow_list: tuple[Entry, ...] = (),
        out: Published | None = None,
    ) -> None:
        self.out = out or Published()
        self._table, self._ledger = table, Ledger(table)
        self._rules, self._allow_list = rules, allow_list

    def join(self, match: Match) -> None:
        both, allowed = (match.old, match.new), self._allowed(match.new.tenant)
        if monitor := allowed.monitor(*((seen.speaker, seen.source) for seen in both)):
            self._spare(match.new, monitor)
        elif match.link is Link.UNSCORABLE:
            self._publish(self._notice(Kind.UNSCORABLE, match.new.speaker, *both))
        else:
            self._link(match, allowed)

    def inspect(self, inspection: Inspection) -> None:
        """Take FraudWhistler's answer on one query into account."""
        seen, flagged = inspection.sighting, inspection.outcome == "flagged"
        if monitor := self._allowed(seen.tenant).monitor((seen.speaker, seen.source)):
            if flagged:
                self._spare(seen, monitor)
            return
        beyond_chance = chance.record(inspection, self._table, self._rules)
        if not flagged or not self._ledger.mark("unstable", seen):
            return
        notice = self._notice(Kind.ONE_SHOT, seen.speaker, seen)
        notice.tally.beyond_chance |= beyond_chance
        notice.waiting.append(seen.id)
        self._publish(notice)
        for campaign in self._ledger.find(seen)[0]:
            campaign.tally.unstable = True
            self._publish(campaign)

    def close(self, *, everything: bool = False) -> None:
        """Close what the window has passed over in silence, and what the allow-list explains."""
        now_ms, rules = self._table.now_ms, self._rules
        # The slack lets a query at the very end of the window reach this stage first.
        cutoff_ms = now_ms - rules.window_ms - min(rules.grace_ms // 2, 60_000)
        closed = 0
        for campaign_id, grew_ms in self._ledger.open_since().items():
            silent = everything or grew_ms <= cutoff_ms
            if (silent or self._allow_list) and (campaign := self._ledger.campaign(campaign_id)):
                entry = None if silent else self._explanation(campaign)
                if silent or entry:
                    self.out.findings.append(findings.close(campaign, now_ms, allowed_by=entry))
                    self._ledger.remove(campaign)
                    closed += 1
            if closed == _CLOSED_PER_TICK and not everything:
                break

    def standing(self, seen: Sighting) -> Verdict | None:
        """The verdict on a query that some match has named, or None if none has."""
        campaigns, members = self._ledger.find(seen)
        if seen.member not in members[seen.take]:
            return None
        if campaigns[0].uid:
            return findings.verdict(campaigns[0], seen.id)
        return Verdict(seen.id, "clear")

    def _link(self, match: Match, allowed: Allowed) -> None:
        both = (match.old, match.new)
        campaigns, members = self._ledger.find(*both)
        strangers = [seen for seen in both if seen.member not in members[seen.take]]
        if match.link is Link.RETRY and not campaigns:
            return
        if match.link in (Link.SIMILAR, Link.RETRY) and len(campaigns) == 1 and not strangers:
            return  # Another of the query's keys has found the same.
        if match.new_frames and not self._stands(match, allowed):
            return

        campaign = self._merge(campaigns) or Campaign(
            hashing.number(match.old.member, match.new.member), Tally.of(match.old), []
        )
        for seen in strangers:
            campaign.tally.absorb(Tally.of(seen))
            campaign.tally.unstable |= self._ledger.has_mark("unstable", seen)
            campaign.waiting.append(seen.id)
            members[seen.take].append(seen.member)
            self._ledger.enrol(seen.take, campaign, members[seen.take])
        campaign.tally.paired |= match.link is Link.PAIRED
        if match.link is Link.REPLAY:
            campaign.tally.replayed = True
            campaign.tally.replay_accepted |= any(seen.accepted for seen in both)
        if match.new_frames:
            self._ledger.keep_example(campaign, match.new_frames, match.old_frames)
        self._publish(campaign)

    def _allowed(self, tenant: str) -> Allowed:
        return Allowed.of(self._allow_list, tenant, self._table.now_ms)

    def _spare(self, seen: Sighting, entry: Entry) -> None:
        if self._ledger.mark("spared", seen):
            self.out.allowed.append(entry.name)

    def _stands(self, match: Match, allowed: Allowed) -> bool:
        review = background.review(match, self._table, self._rules, allowed.audio)
        if review.allowed and not review.stands:
            self._spare(match.new, review.allowed)
        for prompt in review.prompts:
            notice = self._notice(Kind.BACKGROUND, prompt.id, match.old, match.new)
            notice.tally.detail = prompt.name
            self._ledger.keep_example(notice, prompt.frames, prompt.frames)
            self._publish(notice)
        return review.stands

    def _explanation(self, campaign: Campaign) -> Entry | None:
        tally, allowed = campaign.tally, self._allowed(campaign.tally.tenant)
        senders = [(member.speaker, member.source) for member in tally.members]
        if tally.lists_every_sender and (monitor := allowed.monitor(*senders)):
            return monitor
        example = self._ledger.example(campaign) if allowed.audio else None
        return background.explained_by(*example, allowed.audio, self._rules) if example else None

    def _merge(self, campaigns: list[Campaign]) -> Campaign | None:
        """The older finding lives on, and the younger closes and names it."""
        if len(campaigns) < 2:
            return campaigns[0] if campaigns else None
        kept, gone = sorted(
            campaigns, key=lambda c: (not c.uid, c.opened_ms, c.tally.first_ms, c.id)
        )
        if gone.uid:
            self.out.findings.append(findings.close(gone, self._table.now_ms, merged_into=kept.uid))
        kept.tally.absorb(gone.tally)
        kept.waiting += gone.waiting
        self._ledger.remove(gone, merged_into=kept)
        return kept

    def _notice(self, kind: Kind, subject: str | int, *queries: Sighting) -> Campaign:
        """A finding about one speaker or one sound, which no match joins to anything else."""
        notice_id = hashing.number(kind, queries[0].tenant, subject)
        notice = self._ledger.campaign(notice_id) or Campaign(notice_id, Tally.of(queries[0]), [])
        notice.tally.notice = kind
        for seen in queries:
            notice.tally.absorb(Tally.of(seen))
        return notice

    def _publish(self, campaign: Campaign) -> None:
        if finding := findings.announce(campaign, self._rules, self._table.now_ms):
            self.out.findings.append(finding)
        if campaign.uid:
            self.out.flagged += [findings.verdict(campaign, name) for name in campaign.waiting]
            campaign.waiting = []
        self._ledger.save(campaign)
