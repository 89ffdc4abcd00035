// SPDX-License-Identifier: GPL-2.0

//! The files of an episode, what is known of them, and what must hold at its end.

use crate::{
    cases::prelude::*,
    fixture::{calls::isolated_pages, gpu::Allocation, mapping::Mapping},
};
use fastrand::Rng;
use rv::Port;
use std::{
    collections::BTreeMap,
    fmt,
    sync::{
        Arc, Mutex, MutexGuard,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

pub const FILES: usize = 4;
pub const ARENA_PAGES: u64 = 48;

/// How far the fuzzer got.
#[derive(Default)]
pub struct Tally(Mutex<BTreeMap<&'static str, u64>>);

impl Tally {
    pub fn count(&self, what: &'static str, amount: u64) {
        *self.0.lock().unwrap().entry(what).or_default() += amount;
    }

    pub fn get(&self, what: &str) -> u64 {
        self.0.lock().unwrap().get(what).copied().unwrap_or(0)
    }
}

impl fmt::Display for Tally {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}", self.0.lock().unwrap())
    }
}

#[derive(Default)]
pub struct Known {
    /// `rv_index` and the size of the ring, once attached.
    pub attached: Option<(u32, u32)>,
    pub ring: Option<raw::Ring>,
    /// Handles and MRs, of which the last are the likeliest to be valid still.
    pub handles: Vec<u64>,
    pub mrs: Vec<Mr>,
    pub accepted: u64,
    ended: u64,
    /// The ring has been corrupted, or was missing for some write.
    pub unaccountable: bool,
}

pub struct Member {
    pub file: raw::File,
    known: Mutex<Known>,
}

impl Member {
    pub fn open() -> Arc<Self> {
        Arc::new(Self {
            file: raw::File::open().unwrap(),
            known: Mutex::default(),
        })
    }

    pub fn known(&self) -> MutexGuard<'_, Known> {
        self.known.lock().unwrap()
    }

    pub fn read_events(&self, most: usize, tally: &Tally) {
        let known = &mut *self.known();
        let Some(ring) = &known.ring else {
            return;
        };
        for event in std::iter::from_fn(|| ring.pop())
            .take(most)
            .map(Event::from)
        {
            let what = match (event.kind, event.status) {
                _ if known.unaccountable => continue,
                (RV_WC_RDMA_WRITE, 0) => "writes sent",
                (RV_WC_RDMA_WRITE, _) => "writes failed",
                (RV_WC_RECV_RDMA_WITH_IMM, 0) => "writes received",
                _ => panic!("{event:?}"),
            };
            tally.count(what, 1);
            known.ended += u64::from(event.is_send());
        }
    }

    fn has_all_events(&self) -> bool {
        let known = self.known();
        if known.unaccountable || known.ring.as_ref().is_none_or(|ring| ring.lost() != 0) {
            return true;
        }
        assert!(known.ended <= known.accepted, "more events than writes");
        known.ended == known.accepted
    }
}

pub struct State<'a> {
    /// File `n` uses port `n % 2`.
    pub files: [Mutex<Arc<Member>>; FILES],
    pub ports: &'a [Port; 2],
    pub config: Config,
    /// The only memory of the process that is registered.
    pub arena: Mapping,
    /// None, or allocations of the arena's size that have one address.
    pub gpu: &'a [Allocation],
    pub pd: verbs::ProtectionDomain,
    pub tally: &'a Tally,
    /// Some lane has been told to wait long for acknowledgements.
    pub is_patient: AtomicBool,
}

impl<'a> State<'a> {
    pub fn new(
        ports: &'a [Port; 2],
        gpu: &'a [Allocation],
        tally: &'a Tally,
        rng: &mut Rng,
    ) -> Self {
        let config = Config {
            lanes: rng.u8(1..=3),
            index_bits: rng.choice([1, 9, 12]).unwrap(),
            queue_depth: rng.choice([1, 3, 16, 200]).unwrap(),
            ring_slots: rng.choice([2, 5, 64, 192]).unwrap(),
            reconnect_timeout: Duration::from_secs(rng.choice([0, 1, 5, 30, 30]).unwrap()),
            heartbeat: Duration::from_millis(rng.choice([0, 0, 100, 900]).unwrap()),
            cache_mib: rng.u32(..2),
            pooled_mr_pages: rng.u32(..4),
            ..Config::new(&rng.u128(..).to_le_bytes())
        };
        Self {
            files: std::array::from_fn(|_| Mutex::new(Member::open())),
            ports,
            gpu,
            config,
            arena: isolated_pages(0, ARENA_PAGES),
            pd: verbs::Context::open(&ports[0].device)
                .unwrap()
                .alloc_pd()
                .unwrap(),
            tally,
            is_patient: AtomicBool::new(false),
        }
    }

    pub fn member(&self, number: usize) -> Arc<Member> {
        self.files[number].lock().unwrap().clone()
    }

    /// Every accepted write must end in one event, and the caches must add up.
    pub fn check_and_close(self) {
        let members: [_; FILES] = std::array::from_fn(|number| self.member(number));
        wait_until("an event for every write", || {
            members
                .iter()
                .for_each(|it| it.read_events(1000, self.tally));
            members.iter().all(|it| it.has_all_events()) || self.is_patient.load(Relaxed)
        });
        for member in members {
            let cache = member.file.cache_stats().unwrap();
            let adds_up = cache.inuse <= cache.count
                && cache.inuse_bytes <= cache.cache_size
                && cache.cache_size <= u64::from(cache.limit_cache_size) * MIB
                && cache.miss == cache.evict + cache.remove + u64::from(cache.count);
            assert!(adds_up, "{cache:?}");
            let gpu = member.file.gpu_cache_stats().unwrap_or_default();
            let adds_up = gpu.inuse <= gpu.count_reg
                && gpu.cache_size <= u64::from(gpu.limit_cache_size) * MIB
                && gpu.miss_reg == gpu.evict_reg + gpu.remove_reg + u64::from(gpu.count_reg)
                && gpu.miss_mmap == gpu.evict_mmap + gpu.remove_mmap + u64::from(gpu.count_mmap);
            assert!(adds_up, "{gpu:?}");
            let lanes = member.file.conn_stats(0, None).unwrap_or_default();
            self.tally
                .count("recoveries seen", lanes.conn_recovery.into());
        }
    }
}
