// SPDX-License-Identifier: GPL-2.0

//! All that differs between the supported kernels. Kbuild sets `linux_7_2` for that release.
//!
//! Elsewhere, use only what both have. 7.2 lacks `Task::tgid` and most errnos above `ERANGE`.

#[cfg(not(linux_7_2))]
pub(crate) use kernel::sync::poll::PollCondVarBox;
#[cfg(linux_7_2)]
pub(crate) use poll::PollCondVarBox;

/// A limit in `ib_device_attr`, which 7.2 declares as signed.
pub(super) fn device_limit(limit: impl TryInto<u32>) -> u32 {
    limit.try_into().unwrap_or(0)
}

/// `EOPNOTSUPP`, for which 7.2 has no constant.
pub(crate) fn not_supported() -> kernel::error::Error {
    kernel::error::Error::from_errno(-(kernel::bindings::EOPNOTSUPP as i32))
}

#[cfg(linux_7_2)]
mod poll {
    use core::ops::Deref;
    use kernel::{
        prelude::*,
        sync::{poll::PollCondVar, LockClassKey},
    };

    /// Like the type in 7.3, except that dropping it sleeps for an RCU grace period.
    pub(crate) struct PollCondVarBox(Pin<KBox<PollCondVar>>);

    impl PollCondVarBox {
        pub(crate) fn new(name: &'static CStr, key: Pin<&'static LockClassKey>) -> Result<Self> {
            KBox::pin_init(PollCondVar::new(name, key), GFP_KERNEL).map(Self)
        }
    }

    impl Deref for PollCondVarBox {
        type Target = PollCondVar;

        fn deref(&self) -> &PollCondVar {
            &self.0
        }
    }
}
