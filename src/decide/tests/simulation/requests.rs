//! The server's side of a schedule: what each request does, and what is sent back.

use super::{
    super::*,
    History,
    server::{Claim, Commit},
    world::{Happening, Letter, NETWORK, NO_PROOF, World},
};

impl World {
    pub fn begin(&mut self, letter: Letter) {
        let claim = self.server.begin(letter.txn, self.keyed);
        if let Claim::Granted = claim {
            // The server's lifetime limit.
            self.after(self.tick * 60, Happening::Kill(letter.txn));
        }
        if !self.is_awaited(letter) {
            return;
        }
        let caller = &mut self.callers[letter.caller];
        let reply = match claim {
            Claim::Granted => {
                if self.keyed {
                    caller.decider.key_claimed();
                }
                caller.saw_key_free = true;
                Happening::Hear(letter, self.run_closure())
            }
            Claim::Conflict => {
                self.seen.insert(History::KeyWasBusy);
                Happening::Hear(letter, Event::Failed(Fault::KeyBusy))
            }
            Claim::Duplicate => {
                caller.decider.key_contested();
                caller.saw_key_free = false;
                Happening::ConfirmDuplicate(letter)
            }
        };
        self.send(reply);
    }

    fn run_closure(&mut self) -> Event {
        match self.rng.u8(..32) {
            0 => Event::Untraceable,
            1 => Event::Failed(Fault::Rejected),
            2..6 => Event::CommitSentElsewhere {
                has_value: self.rng.bool(),
            },
            _ if self.unlucky() => Event::Failed(self.any_fault()),
            _ => Event::WorkDone,
        }
    }

    fn any_fault(&mut self) -> Fault {
        let strain = [Strain::None, Strain::IfRepeated, Strain::Overload][self.rng.usize(..3)];
        match Category::ALL.get(self.rng.usize(..=Category::ALL.len())) {
            Some(&category) => Fault::Transient {
                category,
                hint: Some(self.up_to(4)),
                strain,
            },
            None => Fault::Fatal(Reason::PermanentError),
        }
    }

    pub fn confirm_duplicate(&mut self, letter: Letter) {
        let caught_up = self.server.replicate(self.server.term);
        let event = match self.server.durable_receipt() {
            Some(_) => Event::ReceiptFound,
            None if caught_up => Event::Failed(Fault::KeyBusy),
            None => Event::Failed(NETWORK),
        };
        let unconfirmed = event != Event::ReceiptFound;
        self.note(History::DuplicateKeyNotConfirmed, unconfirmed);
        self.send(Happening::Hear(letter, event));
    }

    pub fn commit(&mut self, letter: Letter, majority: bool) {
        // Any error can come before the commit, with or without an abort, or after it.
        let fault = self.unlucky().then(|| self.any_fault());
        if fault.is_some() && self.rng.bool() {
            if self.rng.bool() {
                self.server.close(letter.txn);
            }
            self.reply(letter, Evidence::None, fault);
            return;
        }
        let did = self.server.commit(letter.txn, self.now);
        let performed = did == Commit::Performed;
        if performed {
            self.note_commit(letter);
            // Trouble matters most just after a commit.
            if self.rng.bool() {
                self.after(self.tick / 64, Happening::Trouble);
            }
        }
        if fault.is_some() {
            self.note(History::CommittedButErrorReturned, performed);
            self.reply(letter, Evidence::None, fault);
        } else if majority {
            let (term, wait) = (self.server.term, self.up_to(1));
            self.after(wait, Happening::Acknowledge { letter, did, term });
        } else {
            self.report(letter, did, false);
        }
    }

    fn note_commit(&mut self, letter: Letter) {
        let (caller, late) = (&self.callers[letter.caller], !self.is_awaited(letter));
        if caller.closure_sent_commit {
            return;
        }
        let resent = caller.last_asked == Some(Ask::Again);
        let answered = caller.answer.is_some();
        self.note(History::CommittedByAResend, resent && !late);
        self.note(History::CommitLandedAfterItsStep, late);
        self.note(History::CommitLandedAfterTheAnswer, late && answered);
    }

    pub fn acknowledge(&mut self, letter: Letter, did: Commit, term: u32) {
        if self.server.replicate(term) {
            return self.report(letter, did, true);
        }
        self.note(History::CommittedWithoutMajority, did == Commit::Performed);
        self.send(Happening::Hear(letter, NO_PROOF));
    }

    /// Replies to a commit that met its write concern.
    fn report(&mut self, letter: Letter, did: Commit, majority: bool) {
        if did != Commit::NoSuchTransaction {
            let arrives = self.reply(letter, Evidence::Committed, None);
            return self.note(History::CommittedButReplyLost, !arrives);
        }
        if self.is_awaited(letter) {
            let stranded = self.server.is_stranded(letter.txn);
            self.note(History::DeniedByOneNodeWhileItCouldReturn, stranded);
            let reaped = self.server.has(letter.txn);
            self.note(History::DeniedAfterTheRecordWasReaped, reaped);
        }
        // The caller fills in the age when the reply arrives.
        let (age, fault) = (Duration::ZERO, Some(transient(Category::Aborted)));
        self.reply(letter, Evidence::Denied { majority, age }, fault);
    }

    pub fn read_receipt(&mut self, letter: Letter) {
        let evidence = match self.server.durable_receipt() {
            Some(txn) if txn == letter.txn => Evidence::Committed,
            Some(_) => Evidence::OtherReceipt,
            None => Evidence::None,
        };
        self.reply(letter, evidence, None);
    }

    fn reply(&mut self, letter: Letter, evidence: Evidence, fault: Option<Fault>) -> bool {
        self.send(Happening::Hear(letter, Event::Answer(evidence, fault)))
    }
}
