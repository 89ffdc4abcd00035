// SPDX-License-Identifier: GPL-2.0

//! The marker trait of `zerocopy`. `rv_derive` has its derive macro.

/// # Safety
///
/// Every byte of every value must be initialised, so the type may have no padding.
pub unsafe trait IntoBytes {}

macro_rules! integers {
    ($($type:ty),*) => {$(
        // SAFETY: An integer has no padding.
        unsafe impl IntoBytes for $type {}
    )*};
}
integers!(u8, u16, u32, u64, usize, i8, i16, i32, i64, isize);

// SAFETY: There is nothing between the elements.
unsafe impl<T: IntoBytes> IntoBytes for [T] {}
// SAFETY: As above.
unsafe impl<T: IntoBytes, const N: usize> IntoBytes for [T; N] {}
