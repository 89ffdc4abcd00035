// SPDX-License-Identifier: GPL-2.0

//! The kernel's interval tree.
//!
//! C header: `include/linux/interval_tree.h`

use super::bindings;
use core::{marker::PhantomData, ptr};
use kernel::prelude::*;

/// An interval of addresses that includes both of its ends.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Interval {
    pub(crate) start: usize,
    pub(crate) last: usize,
}

impl Interval {
    /// Every address.
    pub(crate) const ALL: Self = Self {
        start: 0,
        last: usize::MAX,
    };

    /// How many addresses it has, or `usize::MAX` if that is more.
    #[inline]
    pub(crate) fn len(self) -> usize {
        self.last.saturating_sub(self.start).saturating_add(1)
    }

    /// Whether all of `other` lies in this interval.
    pub(crate) fn contains(self, other: Self) -> bool {
        self.start <= other.start && other.last <= self.last
    }
}

#[repr(C)]
struct Linked<V> {
    links: bindings::interval_tree_node,
    value: V,
}

/// Memory for one interval, so that it can be allocated before a lock is taken.
pub(crate) struct Node<V>(KBox<core::mem::MaybeUninit<Linked<V>>>);

impl<V> Node<V> {
    /// Allocates a node, charged to the caller.
    pub(crate) fn new() -> Result<Self> {
        Ok(Self(KBox::new_uninit(GFP_KERNEL_ACCOUNT)?))
    }
}

/// Intervals, which may overlap, each with a small value. Dropping never sleeps.
///
/// # Invariants
///
/// Every node under `root` is a `Linked<V>` from `KBox::into_raw`, and the tree owns it.
///
/// # Examples
///
/// ```
/// use crate::abstractions::interval_tree::{Interval, IntervalTree, Node};
///
/// let mut tree = IntervalTree::default();
/// // Only making a node allocates, so the tree itself can be under a spinlock.
/// tree.insert(Node::new()?, Interval { start: 0x1000, last: 0x4fff }, 'a');
/// tree.insert(Node::new()?, Interval { start: 0x3000, last: 0x3fff }, 'b');
///
/// let wanted = Interval { start: 0x2000, last: 0x3000 };
/// assert!(tree.containing(wanted).eq(['a']));
/// assert!(tree.overlapping(wanted).eq(['a', 'b']));
/// # Ok::<(), Error>(())
/// ```
pub(crate) struct IntervalTree<V: Copy + PartialEq> {
    root: bindings::rb_root_cached,
    _values: PhantomData<V>,
}

// SAFETY: The tree owns its nodes, and nothing in them is tied to a thread but the values.
unsafe impl<V: Copy + PartialEq + Send> Send for IntervalTree<V> {}

impl<V: Copy + PartialEq> Default for IntervalTree<V> {
    /// An empty tree. It may be moved: no node points back at the root.
    fn default() -> Self {
        Self {
            root: Default::default(),
            _values: PhantomData,
        }
    }
}

impl<V: Copy + PartialEq> IntervalTree<V> {
    /// Adds an interval.
    pub(crate) fn insert(&mut self, node: Node<V>, interval: Interval, value: V) {
        let links = bindings::interval_tree_node {
            start: interval.start,
            last: interval.last,
            ..Default::default()
        };
        let node = KBox::into_raw(node.0.write(Linked { links, value }));
        // SAFETY: The node is valid, in no tree, and starts with its links.
        // INVARIANT: The tree owns it now.
        unsafe { bindings::interval_tree_insert(node.cast(), &mut self.root) };
    }

    /// The nodes that start at or before `starts_by` and end at or after `ends_from`.
    #[inline]
    fn search(
        &self,
        starts_by: usize,
        ends_from: usize,
    ) -> impl Iterator<Item = (*mut Linked<V>, V)> + '_ {
        let mut node: *mut bindings::interval_tree_node = ptr::null_mut();
        core::iter::from_fn(move || {
            // SAFETY: The borrow keeps the tree, and so the previous node, as it is. Both
            // functions only read, and test the two bounds separately, so any pair will do.
            node = unsafe {
                if node.is_null() {
                    let root = ptr::from_ref(&self.root).cast_mut();
                    bindings::interval_tree_iter_first(root, ends_from, starts_by)
                } else {
                    bindings::interval_tree_iter_next(node, ends_from, starts_by)
                }
            };
            let linked = node.cast::<Linked<V>>();
            // SAFETY: By the invariant, a node that is not null is a live `Linked<V>`.
            unsafe { linked.as_ref() }.map(|found| (linked, found.value))
        })
    }

    /// The values of the intervals that contain `interval`, lowest start first.
    #[inline]
    pub(crate) fn containing(&self, interval: Interval) -> impl Iterator<Item = V> + '_ {
        self.search(interval.start, interval.last)
            .map(|(_, value)| value)
    }

    /// The values of the intervals that overlap `interval`, lowest start first.
    pub(crate) fn overlapping(&self, interval: Interval) -> impl Iterator<Item = V> + '_ {
        self.search(interval.last, interval.start)
            .map(|(_, value)| value)
    }

    /// Removes `interval` with this value, if it is there, and returns its memory.
    pub(crate) fn remove(&mut self, interval: Interval, value: V) -> Option<Node<V>> {
        let (node, _) = self
            .search(interval.start, interval.last)
            .find(|&(node, candidate)| {
                // SAFETY: The node was just found in this tree.
                let links = unsafe { &(*node).links };
                candidate == value && (links.start, links.last) == (interval.start, interval.last)
            })?;
        // SAFETY: As above.
        Some(unsafe { self.unlink(node) })
    }

    /// # Safety
    ///
    /// `node` must be in this tree.
    unsafe fn unlink(&mut self, node: *mut Linked<V>) -> Node<V> {
        // SAFETY: By the invariant the node is a box that the tree owned until now.
        unsafe {
            bindings::interval_tree_remove(node.cast(), &mut self.root);
            Node(KBox::from_raw(node.cast()))
        }
    }
}

impl<V: Copy + PartialEq> Drop for IntervalTree<V> {
    fn drop(&mut self) {
        while !self.root.rb_leftmost.is_null() {
            // SAFETY: The leftmost node is in the tree, and a node starts with its `rb_node`.
            unsafe { self.unlink(self.root.rb_leftmost.cast()) };
        }
    }
}

#[cfg(CONFIG_INFINIBAND_RV_KUNIT_TEST)]
mod tests;
