// SPDX-License-Identifier: GPL-2.0

//! An atomic `bool`, kept in 32 bits.

use kernel::sync::atomic::{
    ordering::{AcquireOrRelaxed, Ordering, ReleaseOrRelaxed},
    Atomic,
};

pub struct AtomicFlag(Atomic<u32>);

impl AtomicFlag {
    #[inline]
    pub const fn new(value: bool) -> Self {
        Self(Atomic::new(value as u32))
    }

    #[inline]
    pub fn load(&self, ordering: impl AcquireOrRelaxed) -> bool {
        self.0.load(ordering) != 0
    }

    #[inline]
    pub fn store(&self, value: bool, ordering: impl ReleaseOrRelaxed) {
        self.0.store(value.into(), ordering);
    }

    #[inline]
    pub fn xchg(&self, value: bool, ordering: impl Ordering) -> bool {
        self.0.xchg(value.into(), ordering) != 0
    }

    #[inline]
    pub fn cmpxchg(&self, old: bool, new: bool, ordering: impl Ordering) -> Result<bool, bool> {
        let result = self.0.cmpxchg(old.into(), new.into(), ordering);
        result.map(|_| old).map_err(|found| found != 0)
    }
}
