// SPDX-License-Identifier: GPL-2.0

//! Registered memory, local and remote.

use crate::{Buffer, Endpoint, Result, error::Doing, raw, sys::*};
use std::{
    marker::PhantomData,
    ops::{Deref, Range},
    sync::Arc,
};

/// Memory that writes can be sent from: a [`Buffer`], or bytes in an [`Arc`].
///
/// Both are counted, so that a write in flight can keep them. The count also stops
/// [`Arc::get_mut`] from changing bytes that are being sent.
pub trait Source: sealed::Sealed {}

impl Source for Buffer {}
impl<T: AsRef<[u8]> + Send + Sync + ?Sized + 'static> Source for Arc<T> {}

/// Keeps some memory from being freed.
pub(crate) type Owner = Arc<dyn Send + Sync>;

/// What REG_MEM gives.
pub(crate) type Keys = rv_mem_params_out;

mod sealed {
    use super::{Arc, Buffer, Owner};

    pub trait Sealed {
        /// The address, the length, and what keeps them valid.
        fn parts(&self) -> (*const u8, usize, Owner);
    }

    impl Sealed for Buffer {
        fn parts(&self) -> (*const u8, usize, Owner) {
            (self.as_ptr(), self.len(), self.0.clone())
        }
    }

    impl<T: AsRef<[u8]> + Send + Sync + ?Sized + 'static> Sealed for Arc<T> {
        fn parts(&self) -> (*const u8, usize, Owner) {
            let bytes = T::as_ref(self);
            // The second `Arc` is there because `T` may be unsized.
            (bytes.as_ptr(), bytes.len(), Arc::new(self.clone()))
        }
    }
}

/// Memory that an endpoint can send from. It cannot outlive that memory:
///
/// ```compile_fail,E0505
/// # fn f(endpoint: rv::Endpoint, buffer: rv::Buffer) -> rv::Result<()> {
/// let registration = endpoint.register(&buffer)?;
/// drop(buffer);
/// # Ok(())
/// # }
/// ```
///
/// It may be dropped while writes from it are in flight. The module then keeps the pages pinned in
/// its cache, which makes registering them again cheap.
pub struct Registration<'memory> {
    pub(crate) endpoint: Endpoint,
    pub(crate) owner: Owner,
    /// The module's name for it, with the range and access that were asked for.
    pub(crate) entry: rv_dereg_params_in,
    memory: PhantomData<&'memory [u8]>,
}

impl Registration<'_> {
    pub(crate) fn new(
        endpoint: &Endpoint,
        owner: Owner,
        input: &rv_mem_params_in,
        keys: &Keys,
    ) -> Self {
        Self {
            endpoint: endpoint.clone(),
            owner,
            entry: rv_dereg_params_in {
                mr_handle: keys.mr_handle,
                addr: input.addr,
                length: input.length,
                access: input.access,
                resv: 0,
            },
            memory: PhantomData,
        }
    }
}

impl Drop for Registration<'_> {
    fn drop(&mut self) {
        // This fails only in a forked child or once the device has gone, with nothing left to undo.
        let _ = self.endpoint.file().dereg_mem(self.entry);
    }
}

/// A [`Buffer`], or GPU memory, that peers may write. It is also a [`Registration`] to send from.
///
/// Dropping it does not revoke the key at once, since the module caches it: use
/// [`Endpoint::evict`] for that.
pub struct Exposed<'memory> {
    registration: Registration<'memory>,
    remote: RemoteBuffer,
}

impl<'memory> Exposed<'memory> {
    pub(crate) fn new((registration, keys): (Registration<'memory>, Keys)) -> Self {
        let remote = RemoteBuffer {
            address: keys.iova,
            len: registration.entry.length,
            key: keys.rkey,
            rank: registration.endpoint.rank(),
        };
        Self {
            registration,
            remote,
        }
    }

    /// What a peer needs in order to write here.
    pub fn remote(&self) -> RemoteBuffer {
        self.remote
    }
}

impl<'memory> Deref for Exposed<'memory> {
    type Target = Registration<'memory>;

    fn deref(&self) -> &Self::Target {
        &self.registration
    }
}

/// The destination of a write: a buffer of a peer, and the endpoint there that gets the event.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RemoteBuffer {
    /// Where the peer's NIC sees the first byte.
    pub address: u64,
    /// The length in bytes.
    pub len: u64,
    /// The key that grants access.
    pub key: u32,
    /// The [`Endpoint::rank`] of its owner.
    pub rank: u32,
}

impl RemoteBuffer {
    /// The length of [`RemoteBuffer::to_bytes`].
    pub const ENCODED_LEN: usize = 24;

    /// A part of the buffer, or `None` if `range` is not within it.
    pub fn slice(self, range: Range<u64>) -> Option<Self> {
        (range.end <= self.len).then_some(Self {
            address: self.address.checked_add(range.start)?,
            len: range.end.checked_sub(range.start)?,
            ..self
        })
    }

    /// A form to send to another node.
    pub fn to_bytes(self) -> [u8; Self::ENCODED_LEN] {
        let mut bytes = [0; Self::ENCODED_LEN];
        bytes[..8].copy_from_slice(&self.address.to_be_bytes());
        bytes[8..16].copy_from_slice(&self.len.to_be_bytes());
        bytes[16..20].copy_from_slice(&self.key.to_be_bytes());
        bytes[20..].copy_from_slice(&self.rank.to_be_bytes());
        bytes
    }

    /// Reverses [`RemoteBuffer::to_bytes`].
    pub fn from_bytes(bytes: [u8; Self::ENCODED_LEN]) -> Self {
        use std::array::from_fn;
        Self {
            address: u64::from_be_bytes(from_fn(|i| bytes[i])),
            len: u64::from_be_bytes(from_fn(|i| bytes[8 + i])),
            key: u32::from_be_bytes(from_fn(|i| bytes[16 + i])),
            rank: u32::from_be_bytes(from_fn(|i| bytes[20 + i])),
        }
    }
}

impl Endpoint {
    /// Registers memory to send from. Peers get no access to it.
    ///
    /// It must not be empty, and the pages it touches must fit [`Endpoint::max_registration`].
    pub fn register<'memory>(&self, memory: &'memory impl Source) -> Result<Registration<'memory>> {
        // SAFETY: No remote access is granted.
        let (registration, _) = unsafe { self.register_with(memory, IBV_ACCESS_KERNEL) }?;
        Ok(registration)
    }

    /// Registers a buffer that any peer of the job may write, given its [`Exposed::remote`].
    pub fn expose<'memory>(&self, buffer: &'memory Buffer) -> Result<Exposed<'memory>> {
        let access = raw::ACCESS_KERNEL_WRITABLE;
        // SAFETY: A buffer has its pages to itself until they are unmapped, and they hold atomics.
        unsafe { self.register_with(buffer, access) }.map(Exposed::new)
    }

    /// Unpins this memory and revokes its keys. Gives the number of cache entries that went.
    ///
    /// An entry stays while a registration or a write in flight uses it.
    pub fn evict(&self, memory: &impl Source) -> Result<u32> {
        let (start, len, _) = memory.parts();
        let evicted = self.file().evict_range(start as u64, len as u64);
        Ok(evicted.doing("evict memory")?.count)
    }

    /// # Safety
    ///
    /// As for [`raw::File::reg_mem`].
    unsafe fn register_with<'memory>(
        &self,
        memory: &'memory impl Source,
        access: u32,
    ) -> Result<(Registration<'memory>, Keys)> {
        let (start, len, owner) = memory.parts();
        let input = rv_mem_params_in {
            addr: start as u64,
            length: len as u64,
            access,
            ..Default::default()
        };
        // SAFETY: The caller vouches for the range. The oldest form says all that a kernel MR
        // needs, and every module accepts it.
        let keys = unsafe { self.file().reg_mem_r1(input) };
        let keys =
            keys.map_err(|errno| self.refused("register memory", RV_IOCTL_REG_MEM_R1, errno))?;
        Ok((Registration::new(self, owner, &input, &keys), keys))
    }
}

#[cfg(test)]
mod tests {
    use super::RemoteBuffer;

    const REMOTE: RemoteBuffer = RemoteBuffer {
        address: 0x7f00_0000_1000,
        len: 100,
        key: 0xabcd_ef01,
        rank: 3,
    };

    #[test]
    fn a_remote_buffer_survives_encoding() {
        assert_eq!(RemoteBuffer::from_bytes(REMOTE.to_bytes()), REMOTE);
    }

    #[test]
    fn a_slice_stays_within_its_buffer() {
        let tail = REMOTE.slice(40..100).unwrap();
        assert_eq!((tail.address, tail.len), (REMOTE.address + 40, 60));
        assert_eq!(REMOTE.slice(40..101), None);
        assert_eq!(REMOTE.slice(tail.len..1), None);
    }
}
