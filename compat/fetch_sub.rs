// SPDX-License-Identifier: GPL-2.0

//! `Atomic::fetch_sub`.

use kernel::sync::atomic::{ordering::Ordering, Atomic};

pub trait FetchSub<T> {
    fn fetch_sub(&self, value: T, ordering: impl Ordering) -> T;
}

macro_rules! integers {
    ($($type:ty),*) => {$(
        impl FetchSub<$type> for Atomic<$type> {
            #[inline]
            fn fetch_sub(&self, value: $type, ordering: impl Ordering) -> $type {
                self.fetch_add(value.wrapping_neg(), ordering)
            }
        }
    )*};
}
integers!(u32, u64, usize, i32, i64, isize);
