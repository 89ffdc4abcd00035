// SPDX-License-Identifier: GPL-2.0

//! A `PollCondVar` on the heap. Unlike the real one, it sleeps for an RCU grace period when dropped.

use core::ops::Deref;
use kernel::{
    prelude::*,
    sync::{poll::PollCondVar, LockClassKey},
};

pub struct PollCondVarBox(Pin<KBox<PollCondVar>>);

impl PollCondVarBox {
    pub fn new(name: &'static core::ffi::CStr, key: Pin<&'static LockClassKey>) -> Result<Self> {
        // The kernel's `CStr` may be a type of its own.
        let name = CStr::from_bytes_with_nul(name.to_bytes_with_nul()).map_err(|_| EINVAL)?;
        KBox::pin_init(PollCondVar::new(name, key), GFP_KERNEL).map(Self)
    }
}

impl Deref for PollCondVarBox {
    type Target = PollCondVar;

    #[inline]
    fn deref(&self) -> &PollCondVar {
        &self.0
    }
}
