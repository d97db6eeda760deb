//! The callers' side of a schedule: each decider's steps, carried out over a faulty network.

use super::{
    super::*,
    History,
    world::{Happening, Letter, NETWORK, NO_PROOF, World},
};

impl World {
    pub fn hear(&mut self, letter: Letter, event: Event) {
        if !self.is_awaited(letter) {
            return;
        }
        let event = self.observe(letter, event);
        let has_budget = self.rng.u8(..10) > 0;
        let caller = &mut self.callers[letter.caller];
        let elapsed = self.now - caller.began;
        let step = caller.decider.next(event, elapsed, || has_budget);
        caller.turn += 1;
        caller.check(step, self.now, &self.server);
        self.note_decision(letter, event, step);

        let letter = self.letter(letter.caller);
        match step {
            Step::Wait { pause, .. } => {
                self.send(Happening::Kill(letter.txn));
                self.after(pause, Happening::Hear(letter, Event::Ready));
            }
            Step::Attempt { until } => self.attempt(letter.caller, until - elapsed),
            Step::Ask { ask, at, until } => {
                self.after(until - elapsed, Happening::Hear(letter, NO_PROOF));
                self.ask(letter, ask, at - elapsed);
            }
            Step::Finish(verdict) => self.finish(letter, verdict),
        }
    }

    /// Does what the caller does before it tells the decider of `event`.
    fn observe(&mut self, letter: Letter, mut event: Event) -> Event {
        let caller = &mut self.callers[letter.caller];
        match &mut event {
            Event::Answer(Evidence::Denied { age, .. }, _) => *age = self.now - caller.sent_at,
            Event::Failed(Fault::KeyBusy) => caller.saw_key_free = false,
            Event::WorkDone => caller.has_value = true,
            Event::CommitSentElsewhere { .. } | Event::Untraceable => {
                caller.has_value = event == Event::CommitSentElsewhere { has_value: true };
                caller.closure_sent_commit = true;
                self.ask(letter, Ask::Commit, Duration::ZERO);
            }
            _ => {}
        }
        event
    }

    fn note_decision(&mut self, letter: Letter, event: Event, step: Step) {
        let caller = &self.callers[letter.caller];
        let by_receipt = caller.last_asked == Some(Ask::Receipt);
        let by_closure = caller.closure_sent_commit;
        let answered = matches!(event, Event::Answer(..));
        match step {
            Step::Wait { .. } => self.note(History::RetriedAfterProofOfAbort, answered),
            Step::Finish(Verdict::Committed) => {
                self.note(History::ProvedByOwnReceipt, by_receipt);
                self.note(History::ClosureCommitProved, by_closure);
            }
            Step::Finish(Verdict::Replay) => self.note(History::SettledByARivalsReceipt, answered),
            Step::Finish(Verdict::Failed(_)) => {
                self.note(History::ClosureCommitDisproved, by_closure);
            }
            _ => {}
        }
    }

    fn attempt(&mut self, caller: usize, limit: Duration) {
        self.callers[caller].txn = self.transactions;
        self.transactions += 1;
        let letter = self.letter(caller);
        self.after(limit, Happening::Hear(letter, Event::Failed(NETWORK)));
        self.send(Happening::Begin(letter));
    }

    fn ask(&mut self, letter: Letter, ask: Ask, pause: Duration) {
        let caller = &mut self.callers[letter.caller];
        caller.last_asked = Some(ask);
        if ask == Ask::Commit {
            caller.sent.push(letter.txn);
            caller.sent_at = self.now;
        }
        let majority = !caller.asked_one_node();
        let request = match ask {
            Ask::Commit | Ask::Again => Happening::Commit { letter, majority },
            Ask::Receipt => Happening::ReadReceipt(letter),
        };
        let arrives = self.send_after(pause, request);
        self.note(History::RequestLost, !arrives);
        // Under overload the driver repeats a send by itself, with the write concern unchanged.
        if ask == Ask::Commit && self.rng.bool() {
            self.send(request);
        }
    }

    fn finish(&mut self, letter: Letter, verdict: Verdict) {
        self.send(Happening::Kill(letter.txn));
        let caller = &mut self.callers[letter.caller];
        if caller.answer.is_some() {
            caller.resolution = Some(verdict);
            return;
        }
        caller.answer = Some(verdict);
        if verdict == Verdict::Unknown(Reason::CommitUnconfirmed) {
            let later = [self.tick, secs(9 * 60), secs(45 * 60)][self.rng.usize(..3)];
            self.after(later, Happening::Resolve(letter));
        }
    }

    /// `InDoubt::resolve` asks the session through a decider of its own.
    pub fn resolve(&mut self, letter: Letter) {
        let decider = Decider::new(self.policy(), false, self.rng.u64(..));
        let caller = &mut self.callers[letter.caller];
        (caller.decider, caller.began) = (decider, self.now);
        (caller.has_value, caller.saw_key_free) = (true, true);
        let sent = Event::CommitSentElsewhere { has_value: true };
        let Step::Ask { ask, at, until } = caller.decider.on(sent, START) else {
            panic!("resolve() asked nothing");
        };
        self.after(until, Happening::Hear(letter, NO_PROOF));
        self.ask(letter, ask, at);
    }
}
