// SPDX-License-Identifier: GPL-2.0

//! A model check of the real credit accounting: two ends that write to each other over one QP.
//!
//! The QP is reliable and ordered. A message takes its receive the moment it is posted, which is
//! the worst case, and its completion is handled at any later time.

use std::collections::VecDeque;

use proptest::prelude::*;
use stateright::{Model, Property};

use crate::checker::{bound, refute, verify};
use crate::credits::{window, Receives, SendCredits};

const COVERED: &str = "every credit and every control message has a receive";
const LIVE: &str = "every write is sent in the end";
const AFRESH: &str = "a new connection starts with a whole window";
const BOTH_EMPTY: &str = "the senders run out of credits";

/// A way to misuse the accounting.
#[derive(Clone, Copy, PartialEq)]
enum Defect {
    WritesAreFree,
    RepostsAreForgotten,
    GrantsNeedCredit,
    CreditsOutliveTheQp,
}

#[derive(Clone)]
struct CreditsModel {
    /// Receives per end.
    depth: [u16; 2],
    /// Writes that each end has to send on each connection.
    writes: [u16; 2],
    heartbeats: u8,
    /// How many receives each end may withhold at a time.
    withheld: u8,
    recoveries: u8,
    defect: Option<Defect>,
}

#[derive(Clone, Copy, Debug, PartialEq, Hash)]
enum Completion {
    Write,
    Heartbeat,
    Grant(u32),
}

#[derive(Clone, Debug, PartialEq, Hash)]
struct End {
    credits: SendCredits,
    receives: Receives,
    posted: u32,
    completions: VecDeque<Completion>,
    /// The completions in the batch that is being handled.
    batch: usize,
    withheld: u8,
    grant_in_flight: bool,
    writes_left: u16,
}

#[derive(Clone, Debug, PartialEq, Hash)]
struct Pair {
    ends: [End; 2],
    heartbeats_left: u8,
    recoveries_left: u8,
    overrun: bool,
    is_new: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Move {
    Write,
    Heartbeat,
    /// Handles a completion, after polling all that there are if no batch is open.
    Handle,
    /// The same for a write, whose receive is withheld.
    Withhold,
    Release,
    GrantCompletes,
    Recover,
}

impl CreditsModel {
    fn connect(&self) -> [End; 2] {
        [0, 1].map(|side| End {
            credits: SendCredits::new(Some(window(self.depth[1 - side]))),
            receives: Receives::new(self.depth[side], true),
            posted: self.depth[side].into(),
            completions: VecDeque::new(),
            batch: 0,
            withheld: 0,
            grant_in_flight: false,
            writes_left: self.writes[side],
        })
    }

    fn send(pair: &mut Pair, side: usize, message: Completion) {
        let peer = &mut pair.ends[1 - side];
        pair.overrun |= peer.posted == 0;
        peer.posted = peer.posted.saturating_sub(1);
        peer.completions.push_back(message);
    }

    /// Does what the driver does after a batch, a release or a grant's completion.
    fn replenish(&self, pair: &mut Pair, side: usize) {
        let end = &mut pair.ends[side];
        if end.batch > 0 {
            return;
        }
        let count = end.receives.take_repost();
        if self.defect != Some(Defect::RepostsAreForgotten) {
            end.posted += count;
        }
        if self.defect == Some(Defect::GrantsNeedCredit) && end.credits.available() == 0 {
            return;
        }
        if let Some(limit) = end.receives.take_grant() {
            end.grant_in_flight = true;
            Self::send(pair, side, Completion::Grant(limit));
        }
    }

    /// Returns the moves that the system is bound to make sooner or later.
    fn sure_moves(end: &End) -> impl Iterator<Item = Move> {
        let can_write = end.writes_left > 0 && end.credits.available() > 0;
        let moves = [
            (can_write, Move::Write),
            (!end.completions.is_empty(), Move::Handle),
            (end.withheld > 0, Move::Release),
            (end.grant_in_flight, Move::GrantCompletes),
        ];
        moves.into_iter().filter(|m| m.0).map(|m| m.1)
    }
}

impl Model for CreditsModel {
    type State = Pair;
    type Action = (usize, Move);

    fn init_states(&self) -> Vec<Pair> {
        vec![Pair {
            ends: self.connect(),
            heartbeats_left: self.heartbeats,
            recoveries_left: self.recoveries,
            overrun: false,
            is_new: true,
        }]
    }

    fn actions(&self, pair: &Pair, moves: &mut Vec<(usize, Move)>) {
        for (side, end) in pair.ends.iter().enumerate() {
            moves.extend(Self::sure_moves(end).map(|what| (side, what)));
            if pair.heartbeats_left > 0 {
                moves.push((side, Move::Heartbeat));
            }
            if end.withheld < self.withheld && end.completions.front() == Some(&Completion::Write) {
                moves.push((side, Move::Withhold));
            }
        }
        if pair.recoveries_left > 0 {
            moves.push((0, Move::Recover));
        }
    }

    fn next_state(&self, before: &Pair, (side, what): (usize, Move)) -> Option<Pair> {
        let mut pair = before.clone();
        pair.is_new = what == Move::Recover;
        let end = &mut pair.ends[side];
        match what {
            Move::Write => {
                end.writes_left -= 1;
                if self.defect != Some(Defect::WritesAreFree) {
                    end.credits.spend(1);
                }
                Self::send(&mut pair, side, Completion::Write);
            }
            Move::Heartbeat => {
                pair.heartbeats_left -= 1;
                Self::send(&mut pair, side, Completion::Heartbeat);
            }
            Move::Handle | Move::Withhold => {
                if end.batch == 0 {
                    end.batch = end.completions.len();
                }
                end.batch -= 1;
                match end.completions.pop_front()? {
                    Completion::Write if what == Move::Withhold => {
                        end.withheld += 1;
                        end.receives.on_write_withheld();
                    }
                    Completion::Write => end.receives.on_write(),
                    Completion::Heartbeat => end.receives.on_control(),
                    Completion::Grant(limit) => {
                        end.receives.on_control();
                        end.credits.on_grant(limit);
                    }
                }
                self.replenish(&mut pair, side);
            }
            Move::Release => {
                end.withheld -= 1;
                end.receives.release(1);
                self.replenish(&mut pair, side);
            }
            Move::GrantCompletes => {
                end.grant_in_flight = false;
                end.receives.on_grant_sent();
                self.replenish(&mut pair, side);
            }
            Move::Recover => {
                pair.recoveries_left -= 1;
                pair.ends = self.connect();
                if self.defect == Some(Defect::CreditsOutliveTheQp) {
                    pair.ends[side].credits = before.ends[side].credits.clone();
                }
            }
        }
        Some(pair)
    }

    fn properties(&self) -> Vec<Property<Self>> {
        vec![
            Property::<Self>::always(COVERED, |_, pair| {
                let covered =
                    |side: usize| pair.ends[side].credits.available() < pair.ends[1 - side].posted;
                !pair.overrun && covered(0) && covered(1)
            }),
            // Every move uses something up, so each run reaches a state with no sure move.
            Property::<Self>::always(LIVE, |_, pair| {
                pair.ends.iter().all(|end| end.writes_left == 0)
                    || pair.ends.iter().flat_map(Self::sure_moves).next().is_some()
            }),
            Property::<Self>::always(AFRESH, |model, pair| {
                let whole = |side: usize| {
                    pair.ends[side].credits.available() == u32::from(window(model.depth[1 - side]))
                };
                !pair.is_new || (whole(0) && whole(1))
            }),
            Property::<Self>::sometimes(BOTH_EMPTY, |model, pair| {
                let blocked = |end: &End| end.writes_left > 0 && end.credits.available() == 0;
                let mut ends = pair.ends.iter().zip(model.writes);
                ends.all(|(end, writes)| writes == 0 || blocked(end))
            }),
        ]
    }
}

/// Windows of 2 and 3, used up at both ends.
const BOTH_WAYS: CreditsModel = CreditsModel {
    depth: [18, 19],
    writes: [4, 3],
    heartbeats: 1,
    withheld: 1,
    recoveries: 1,
    defect: None,
};

/// A window of 8, so that reposts and grants wait for a chain, and more writes than receives.
const ONE_WAY: CreditsModel = CreditsModel {
    depth: [24, 24],
    writes: [26, 0],
    heartbeats: 0,
    ..BOTH_WAYS
};

#[test]
fn holds_with_writes_both_ways() {
    let larger = CreditsModel {
        depth: [21, 21],
        writes: [8, 8],
        heartbeats: 0,
        recoveries: 0,
        ..BOTH_WAYS
    };
    verify("credits both ways", bound(BOTH_WAYS, larger));
}

#[test]
fn holds_with_chained_reposts() {
    let larger = CreditsModel {
        depth: [32, 32],
        writes: [40, 0],
        recoveries: 0,
        ..ONE_WAY
    };
    verify("credits one way", bound(ONE_WAY, larger));
}

#[test]
fn each_property_fails_when_the_accounting_is_misused() {
    for (property, defect, model) in [
        (COVERED, Defect::WritesAreFree, ONE_WAY),
        (COVERED, Defect::RepostsAreForgotten, ONE_WAY),
        (LIVE, Defect::GrantsNeedCredit, BOTH_WAYS),
        (LIVE, Defect::CreditsOutliveTheQp, BOTH_WAYS),
        (AFRESH, Defect::CreditsOutliveTheQp, BOTH_WAYS),
    ] {
        let defect = Some(defect);
        refute(property, CreditsModel { defect, ..model });
    }
}

proptest! {
    #![proptest_config(ProptestConfig::with_cases(48))]

    /// Real depths are too large to enumerate. Each move is repeated, to pile up completions.
    #[test]
    fn holds_on_random_runs_at_real_depths(
        depth in [63..=511u16, 63..=511u16],
        choices in proptest::collection::vec((any::<prop::sample::Index>(), 1..200u8), 400),
    ) {
        let model = CreditsModel {
            depth,
            writes: [4000; 2],
            heartbeats: 4,
            withheld: 200,
            recoveries: 0,
            defect: None,
        };
        let mut properties = model.properties();
        properties.retain(|property| property.name != BOTH_EMPTY);
        let mut pair = model.init_states().remove(0);
        let moves = |pair: &Pair| {
            let mut moves = Vec::new();
            model.actions(pair, &mut moves);
            moves
        };
        for (choice, repeats) in choices {
            let possible = moves(&pair);
            if possible.is_empty() {
                break;
            }
            let chosen = *choice.get(&possible);
            for _ in 0..repeats {
                if !moves(&pair).contains(&chosen) {
                    break;
                }
                pair = model.next_state(&pair, chosen).unwrap();
                for property in &properties {
                    prop_assert!((property.condition)(&model, &pair), "{}", property.name);
                }
            }
        }
    }
}
