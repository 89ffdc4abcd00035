// SPDX-License-Identifier: GPL-2.0

//! Pinning the pages of a process, and telling whether it still has them mapped.
//!
//! A page fault can take as long as the process likes, for instance with `userfaultfd`. Unlike
//! `ib_umem_get`, nothing here involves a device, so none has to be kept meanwhile.
//!
//! C header: `include/linux/mm.h`

use super::{bindings, interval_tree::Interval};
use core::mem;
use kernel::{
    alloc::flags::__GFP_NOWARN, error::to_result, mm::Mm, page::PAGE_SIZE, prelude::*,
    sync::aref::ARef, task::might_sleep,
};

/// The most pages that are pinned in one call, which keeps interrupts off.
const PIN_BATCH: usize = 512;

/// How many pages are looked up at once, into an array on the stack.
pub(crate) const LOOKUP_BATCH: usize = 32;

/// Tells a page from all others for as long as somebody keeps it pinned. It gives no access.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
#[repr(transparent)]
pub(crate) struct PageId(usize);

/// What the caller has pinned and may pin, in bytes.
#[derive(Clone, Copy)]
pub(crate) struct Memlock {
    pub(crate) pinned: usize,
    pub(crate) limit: usize,
}

impl Memlock {
    /// `None` if `RLIMIT_MEMLOCK` does not bind the caller.
    pub(crate) fn current() -> Option<Self> {
        let mm = current!().mm()?.as_raw();
        // SAFETY: `mm` is the caller's own, and the other two calls only look at the caller.
        unsafe {
            (!bindings::may_exceed_memlock()).then(|| Self {
                pinned: (bindings::pinned_pages(mm.cast()) as usize).saturating_mul(PAGE_SIZE),
                limit: bindings::memlock_limit(),
            })
        }
    }

    /// By how much pinning `len` more would exceed the limit.
    pub(crate) fn excess(self, len: usize) -> usize {
        self.pinned.saturating_add(len).saturating_sub(self.limit)
    }
}

/// Counts a range as pinned by a process. Dropping may sleep.
///
/// # Invariants
///
/// The whole pages of `range` have been added to the `pinned_vm` of `mm`.
pub(crate) struct MemlockCharge {
    mm: ARef<Mm>,
    range: Interval,
}

// It only points at the address space.
impl Unpin for MemlockCharge {}

impl MemlockCharge {
    /// Charges the caller. `None` if that would exceed its limit.
    pub(crate) fn new(range: Interval) -> Option<Self> {
        let mm = ARef::<Mm>::from(&**current!().mm()?);
        // SAFETY: `mm` is valid.
        let is_charged =
            unsafe { bindings::try_charge_pinned(mm.as_raw().cast(), range.len() / PAGE_SIZE) };
        // INVARIANT: They have just been added.
        is_charged.then(|| Self { mm, range })
    }
}

impl Drop for MemlockCharge {
    fn drop(&mut self) {
        let pages = self.range.len() / PAGE_SIZE;
        // SAFETY: `mm` is valid, and by the invariant it has been charged.
        unsafe { bindings::uncharge_pinned(self.mm.as_raw().cast(), pages) };
    }
}

/// Pages of a process, pinned for the long term. Dropping sleeps.
///
/// # Examples
///
/// ```no_run
/// use crate::abstractions::{interval_tree::Interval, user_pages::*};
///
/// fn pin_for_writing(range: Interval) -> Result<PinnedPages> {
///     PinnedPages::new(MemlockCharge::new(range).ok_or(ENOMEM)?, true)
/// }
/// ```
///
/// # Invariants
///
/// Each of `pages` is the address of a `struct page` on which this value has a pin, for writing if
/// `is_writable`.
pub(crate) struct PinnedPages {
    pages: KVVec<PageId>,
    address: usize,
    is_writable: bool,
    charge: Option<MemlockCharge>,
}

impl PinnedPages {
    /// Pins the caller's pages in the range of `charge`, which must be whole ones.
    pub(crate) fn new(charge: MemlockCharge, is_writable: bool) -> Result<Self> {
        let (range, count) = (charge.range, charge.range.len() / PAGE_SIZE);
        if !is_current(&charge.mm) || (range.start | range.len()) % PAGE_SIZE != 0 {
            return Err(EINVAL);
        }
        // INVARIANT: There are none yet.
        let mut this = Self {
            pages: KVVec::new(),
            address: range.start,
            is_writable,
            charge: Some(charge),
        };
        // The list grows as pages are found, so a huge range of nothing takes no memory.
        while this.pages.len() < count {
            might_sleep();
            let (done, pages) = (this.pages.len(), &mut this.pages);
            let batch = (count - done).min(PIN_BATCH);
            pages.reserve(batch, GFP_KERNEL_ACCOUNT | __GFP_NOWARN)?;
            // SAFETY: The caller has an address space, and the list has room for `batch` more
            // pointers. The call checks the range.
            let pinned = unsafe {
                let start = range.start + done * PAGE_SIZE;
                let room = pages.spare_capacity_mut().as_mut_ptr().cast();
                bindings::pin_pages_long_term(start, batch as c_int, is_writable, room)
            };
            to_result(pinned)?;
            // SAFETY: That many have been stored.
            // INVARIANT: And pinned.
            unsafe { pages.inc_len(pinned as usize) };
        }
        Ok(this)
    }

    /// Where the process had the first page.
    pub(crate) fn address(&self) -> usize {
        self.address
    }

    /// Their size in bytes, which is not 0.
    pub(crate) fn len(&self) -> usize {
        self.pages.len() * PAGE_SIZE
    }

    pub(super) fn is_writable(&self) -> bool {
        self.is_writable
    }

    /// Which pages they are.
    pub(crate) fn ids(&self) -> &[PageId] {
        &self.pages
    }

    /// The array of pages, for calls that only read it.
    pub(super) fn as_raw(&self) -> *mut *mut bindings::page {
        self.pages.as_ptr().cast_mut().cast()
    }

    /// Whether the caller has them where they were. It never sleeps, and may wrongly say no.
    pub(crate) fn are_mapped(&self) -> bool {
        let addresses = (self.address..).step_by(LOOKUP_BATCH * PAGE_SIZE);
        let mut batches = self.pages.chunks(LOOKUP_BATCH).zip(addresses);
        batches.all(|(expected, address)| {
            let mut found = [PageId::default(); LOOKUP_BATCH];
            let found = found.get_mut(..expected.len()).unwrap_or_default();
            find_accessible(address, found) && found == expected
        })
    }

    /// Gives the charge back early, for a driver that is about to pin and charge the same pages.
    #[cfg_attr(not(CONFIG_INFINIBAND_RV_USER_MR), expect(dead_code))]
    pub(crate) fn uncharge(&mut self) {
        self.charge = None;
    }

    /// Unpins them, and returns which they were.
    #[cfg_attr(not(CONFIG_INFINIBAND_RV_USER_MR), expect(dead_code))]
    pub(crate) fn unpin(mut self) -> KVVec<PageId> {
        self.unpin_all()
    }

    /// Leaves them pinned for good, and frees the rest.
    pub(super) fn leak(mut self) {
        // INVARIANT: None is left.
        self.pages.clear();
    }

    fn unpin_all(&mut self) -> KVVec<PageId> {
        // INVARIANT: None is left.
        let mut pages = mem::take(&mut self.pages);
        for batch in pages.chunks_mut(PIN_BATCH) {
            might_sleep();
            // SAFETY: By the invariant these pins were ours. The call only reads the array.
            unsafe {
                let (first, count) = (batch.as_mut_ptr().cast(), batch.len());
                bindings::unpin_user_pages_dirty_lock(first, count, self.is_writable);
            }
        }
        pages
    }
}

impl Drop for PinnedPages {
    fn drop(&mut self) {
        self.unpin_all();
    }
}

/// Whether the caller runs in `mm`.
pub(super) fn is_current(mm: &Mm) -> bool {
    // SAFETY: A task may always read its own `mm`.
    mm.as_raw().cast() == unsafe { bindings::current_mm() }
}

/// Like [`find_mapped`] for the caller, with no lock. It finds only pages that can be read.
fn find_accessible(address: usize, ids: &mut [PageId]) -> bool {
    if current!().mm().is_none() {
        return false;
    }
    let (count, room) = (ids.len().min(PIN_BATCH), ids.as_mut_ptr().cast());
    // SAFETY: The caller has an address space, and `ids` has room for that many pointers.
    let found = unsafe { bindings::find_accessible_pages(address, count as c_int, room) };
    usize::try_from(found) == Ok(ids.len())
}

/// Fills `ids` with the pages that `mm` has mapped from `address` on, whatever their protection.
///
/// Returns whether all of them are present. It sleeps, but faults none in.
pub(crate) fn find_mapped(mm: &Mm, address: usize, ids: &mut [PageId]) -> bool {
    might_sleep();
    if is_current(mm) && find_accessible(address, ids) {
        return true;
    }
    let Some(mm) = mm.mmget_not_zero() else {
        return false;
    };
    let _locked = mm.mmap_read_lock();
    // SAFETY: `mm` has a user and is locked, and `ids` has room for that many pointers.
    let found = unsafe {
        let (mm, room) = (mm.as_raw().cast(), ids.as_mut_ptr().cast());
        bindings::find_mapped_pages(mm, address, ids.len(), room)
    };
    usize::try_from(found) == Ok(ids.len())
}
