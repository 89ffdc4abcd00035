// SPDX-License-Identifier: GPL-2.0

//! Both kinds of cursor, where `RBTree` has only the mutable one, under the shared one's names.

use core::{mem::ManuallyDrop, ptr};
use kernel::rbtree::{Cursor as CursorMut, RBTree};

pub struct Cursor<'a, K, V>(&'a K, &'a V);

impl<K, V> Cursor<'_, K, V> {
    pub fn current(&self) -> (&K, &V) {
        (self.0, self.1)
    }
}

pub trait Cursors<K, V> {
    /// A call finds this before the tree's own method, since it needs only `&self`.
    fn cursor_lower_bound(&self, key: &K) -> Option<Cursor<'_, K, V>>;
    fn cursor_lower_bound_mut(&mut self, key: &K) -> Option<CursorMut<'_, K, V>>;
    fn cursor_front_mut(&mut self) -> Option<CursorMut<'_, K, V>>;
}

impl<K: Ord, V> Cursors<K, V> for RBTree<K, V> {
    fn cursor_lower_bound(&self, key: &K) -> Option<Cursor<'_, K, V>> {
        // SAFETY: A tree is a pointer to nodes that do not point back. The copy is never dropped,
        // and searching it only reads them.
        let mut copy = ManuallyDrop::new(unsafe { ptr::read(self) });
        let cursor = copy.cursor_lower_bound_mut(key)?;
        let (key, value) = cursor.current();
        // SAFETY: They are in a node of `self`, which stays borrowed.
        Some(unsafe { Cursor(&*ptr::from_ref(key), &*ptr::from_ref(value)) })
    }

    fn cursor_lower_bound_mut(&mut self, key: &K) -> Option<CursorMut<'_, K, V>> {
        RBTree::cursor_lower_bound(self, key)
    }

    fn cursor_front_mut(&mut self) -> Option<CursorMut<'_, K, V>> {
        self.cursor_front()
    }
}
