// SPDX-License-Identifier: GPL-2.0

//! A rank's use of `/dev/rv`, through the raw client so that nothing but the module is measured.

use crate::{Result, lab::sleep_until};
use rv::{
    Buffer, Config, Port,
    raw::{self, ACCESS_KERNEL_WRITABLE, File, Ring},
    sys::*,
};

pub const PAGE: usize = 4096;

/// Pages that have been touched, so that registering them takes no fault.
pub fn resident_pages(count: usize) -> Result<Buffer> {
    let buffer = Buffer::new(count * PAGE)?;
    (0..count).for_each(|page| buffer.write_at(page * PAGE, &[1]));
    Ok(buffer)
}

/// Part of a [`Buffer`].
#[derive(Clone, Copy)]
pub struct Span {
    pub addr: u64,
    pub length: u64,
}

impl Span {
    pub fn whole(buffer: &Buffer) -> Self {
        Self {
            addr: buffer.as_ptr() as u64,
            length: buffer.len() as u64,
        }
    }

    #[inline]
    pub fn page(self, index: usize) -> Self {
        Self {
            addr: self.addr + (index * PAGE) as u64,
            length: PAGE as u64,
        }
    }
}

pub struct Rank {
    pub ring: Ring,
    pub file: File,
    port: Port,
    index: u32,
    index_bits: u8,
}

impl Rank {
    /// Open, CAPABILITY, ATTACH and mmap.
    pub fn join(port: &Port, job: &Config) -> Result<Self> {
        let file = File::open()?;
        file.negotiate()?;
        let index = file.attach(raw::attach_params(port, job)?)?.rv_index;
        Ok(Self {
            ring: Ring::map(&file, job.ring_slots)?,
            file,
            port: port.clone(),
            index,
            index_bits: job.index_bits,
        })
    }

    /// A rank on each of `ports`.
    pub fn join_each(ports: &[Port], job: &Config) -> Result<Vec<Self>> {
        ports.iter().map(|port| Self::join(port, job)).collect()
    }

    #[inline]
    pub fn register(&self, Span { addr, length }: Span) -> raw::Result<rv_mem_params_out> {
        // SAFETY: A span lies in a `Buffer`, whose bytes may change at any time.
        unsafe {
            self.file.reg_mem(rv_mem_params_in {
                addr,
                length,
                access: ACCESS_KERNEL_WRITABLE,
                ..Default::default()
            })
        }
    }

    /// REG_MEM and DEREG_MEM, which leave an idle entry in the cache.
    #[inline]
    pub fn touch(&self, span: Span) -> Result<()> {
        let mr_handle = self.register(span)?.mr_handle;
        Ok(self.file.dereg_mem(rv_dereg_params_in {
            mr_handle,
            addr: span.addr,
            length: span.length,
            access: ACCESS_KERNEL_WRITABLE,
            ..Default::default()
        })?)
    }

    fn create(&self, peer: &Port) -> Result<u64> {
        let params = raw::create_params(&self.port, &peer.as_peer());
        Ok(self.file.conn_create(params)?.handle)
    }

    fn connect(&self, handle: u64, peer: &Port) -> Result<()> {
        let path = raw::path_record(&self.port, &peer.as_peer());
        Ok(self.file.conn_connect(handle, path)?)
    }

    fn await_connected(&self, handle: u64) -> Result<()> {
        sleep_until("a connection", || Ok(self.file.conn_connected(handle)?))
    }

    /// Connects two ranks on different nodes, in PSM3's order. Gives this rank's handle.
    pub fn link(&self, other: &Self) -> Result<u64> {
        let (ours, theirs) = (self.create(&other.port)?, other.create(&self.port)?);
        self.connect(ours, &other.port)?;
        other.connect(theirs, &self.port)?;
        self.await_connected(ours)?;
        other.await_connected(theirs)?;
        Ok(ours)
    }

    /// Takes a handle on a connection that the job has already.
    pub fn share_link(&self, peer: &Port) -> Result<()> {
        let handle = self.create(peer)?;
        self.connect(handle, peer)?;
        self.await_connected(handle)
    }

    /// Links to `receiver`, and prepares a write of all of `source` to `target` there.
    pub fn prepare_write(
        &self,
        receiver: &Self,
        source: Span,
        target: Span,
    ) -> Result<rv_post_write_params_in> {
        let target = receiver.register(target)?;
        Ok(rv_post_write_params_in {
            handle: self.link(receiver)?,
            loc_addr: source.addr,
            loc_mr_handle: self.register(source)?.mr_handle,
            loc_mr_addr: source.addr,
            loc_mr_length: source.length,
            loc_mr_access: ACCESS_KERNEL_WRITABLE,
            rkey: target.rkey,
            rem_addr: target.iova,
            length: source.length,
            wr_id: 1,
            immed: raw::immediate(self.index_bits, receiver.index, 0).ok_or("bad rv_index")?,
            resv: 0,
        })
    }

    /// Reads an event, which must be a good one, and gives its `wr_id`.
    #[inline]
    pub fn good_event(&self) -> Result<Option<u64>> {
        match self.ring.pop() {
            None => Ok(None),
            Some(event) if event.wc.status == 0 => Ok(Some(event.wc.wr_id)),
            Some(event) => Err(format!("an event has status {}", event.wc.status).into()),
        }
    }
}
