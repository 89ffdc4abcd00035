// SPDX-License-Identifier: GPL-2.0

//! A queue that gives each of its senders an equal share of bytes: self-clocked fair queueing.
//!
//! Each item gets the *finish* that it would have if its sender were served alone, counted in bytes
//! from the finish of the item that left last. The lowest finish leaves first. An empty queue has
//! no memory of its own, and nothing here sleeps but [`Spare::new`].

use kernel::{alloc::Flags, error::Result, rbtree::*};

/// The finish, and a serial number that keeps equal ones in their order of arrival.
type Position = (u64, u64);

/// The memory that adding one item can take.
pub(crate) struct Spare<T> {
    item: RBTreeNodeReservation<Position, (u32, T)>,
    sender: RBTreeNodeReservation<u32, u64>,
}

impl<T> Spare<T> {
    pub(crate) fn new(flags: Flags) -> Result<Self> {
        Ok(Self {
            item: RBTreeNodeReservation::new(flags)?,
            sender: RBTreeNodeReservation::new(flags)?,
        })
    }
}

#[cfg_attr(test, derive(Clone, Debug, PartialEq, Hash))]
pub(crate) struct FairQueue<T> {
    /// Each with its sender.
    items: RBTree<Position, (u32, T)>,
    /// The finish of each sender's last item.
    senders: RBTree<u32, u64>,
    /// The finish of the item that left last.
    served: u64,
    next_serial: u64,
    len: u32,
}

impl<T> FairQueue<T> {
    pub(crate) fn new() -> Self {
        Self {
            items: RBTree::new(),
            senders: RBTree::new(),
            served: 0,
            next_serial: 0,
            len: 0,
        }
    }

    #[inline]
    pub(crate) fn len(&self) -> u32 {
        self.len
    }

    /// About how many bytes of `sender` have yet to leave.
    pub(crate) fn bytes_of(&self, sender: u32) -> u64 {
        let last = self.senders.get(&sender);
        last.map_or(0, |finish| finish.saturating_sub(self.served))
    }

    /// Adds an item behind the others of its sender.
    pub(crate) fn push(&mut self, sender: u32, bytes: u64, item: T, spare: Spare<T>) {
        if self.len == 0 {
            (self.served, self.next_serial) = (0, 0);
        }
        let start = self.senders.get(&sender).map_or(self.served, |last| *last);
        let finish = start.saturating_add(bytes);
        self.senders.insert(spare.sender.into_node(sender, finish));
        let position = (finish, self.next_serial);
        self.items
            .insert(spare.item.into_node(position, (sender, item)));
        self.next_serial += 1;
        self.len += 1;
    }

    /// Takes the item whose turn it is.
    pub(crate) fn pop(&mut self) -> Option<T> {
        let position = *self.items.keys().next()?;
        self.served = position.0;
        self.remove(position)
    }

    fn remove(&mut self, position: Position) -> Option<T> {
        let (sender, item) = self.items.remove(&position)?;
        if self.senders.get(&sender) == Some(&position.0) {
            self.senders.remove(&sender);
        }
        self.len -= 1;
        Some(item)
    }

    /// Takes the first item from `search` on that is `wanted`, and moves `search` there.
    ///
    /// So all can be taken in one pass, with the queue's lock dropped in between.
    pub(crate) fn take_next(
        &mut self,
        search: &mut Search,
        wanted: impl Fn(&T) -> bool,
    ) -> Option<T> {
        let mut cursor = self.items.cursor_lower_bound_mut(&search.0)?;
        while !wanted(&cursor.current().1 .1) {
            cursor = cursor.move_next()?;
        }
        search.0 = *cursor.current().0;
        self.remove(search.0)
    }
}

/// How far [`FairQueue::take_next`] has come. It starts at the front.
#[derive(Default)]
pub(crate) struct Search(Position);
