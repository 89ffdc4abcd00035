// SPDX-License-Identifier: GPL-2.0

//! As much of the kernel's `RBTree` as the module's pure files use, on a `BTreeMap`.

use std::{
    collections::{btree_map, BTreeMap},
    marker::PhantomData,
};

use crate::{alloc::Flags, error::Result};

pub struct RBTreeNodeReservation<K, V>(PhantomData<(K, V)>);

impl<K, V> RBTreeNodeReservation<K, V> {
    pub fn new(_: Flags) -> Result<Self> {
        Ok(Self(PhantomData))
    }

    pub fn into_node(self, key: K, value: V) -> (K, V) {
        (key, value)
    }
}

#[derive(Clone, Debug, PartialEq, Hash)]
pub struct RBTree<K, V>(BTreeMap<K, V>);

impl<K: Ord, V> RBTree<K, V> {
    pub fn new() -> Self {
        Self(BTreeMap::new())
    }

    pub fn insert(&mut self, (key, value): (K, V)) {
        self.0.insert(key, value);
    }

    pub fn get(&self, key: &K) -> Option<&V> {
        self.0.get(key)
    }

    pub fn remove(&mut self, key: &K) -> Option<V> {
        self.0.remove(key)
    }

    pub fn keys(&self) -> impl Iterator<Item = &K> {
        self.0.keys()
    }

    pub fn cursor_lower_bound_mut(&mut self, key: &K) -> Option<Cursor<'_, K, V>> {
        Cursor::at_first(self.0.range(key..))
    }
}

pub struct Cursor<'a, K, V> {
    current: (&'a K, &'a V),
    rest: btree_map::Range<'a, K, V>,
}

impl<'a, K, V> Cursor<'a, K, V> {
    fn at_first(mut rest: btree_map::Range<'a, K, V>) -> Option<Self> {
        let current = rest.next()?;
        Some(Self { current, rest })
    }

    pub fn current(&self) -> (&K, &V) {
        self.current
    }

    pub fn move_next(self) -> Option<Self> {
        Self::at_first(self.rest)
    }
}
