// SPDX-License-Identifier: GPL-2.0

//! A client for `/dev/rv`: RDMA writes over connections that a job's processes share.
//!
//! Each process opens an [`Endpoint`] on a [`Port`]. Endpoints of one user with the same port and
//! [job key](Config::job_key) form a job, and share one [`Connection`] to each remote port.
//!
//! The module moves data and nothing else. Over a channel of your own, such as TCP, send your
//! peers the [`Peer`] of your port and a [`RemoteBuffer`] for each buffer that they may write.
//!
//! ```no_run
//! use rv::{Config, Endpoint, Event, Peer, Port, RemoteBuffer, Write};
//! use std::{sync::Arc, time::Duration};
//!
//! # fn send(peer: Peer, target: RemoteBuffer) -> Result<(), Box<dyn std::error::Error>> {
//! let port = Port::find("192.0.2.1".parse()?)?;
//! let endpoint = Endpoint::open(&port, &Config::new(b"my job"))?;
//! let connection = endpoint.create_connection(&peer)?;
//! // The peer must have created its side by now.
//! connection.connect()?;
//! connection.wait_connected(Duration::from_secs(30))?;
//!
//! let message = Arc::new(*b"hello");
//! let source = endpoint.register(&message)?;
//! endpoint.post(&Write::new(&connection, &source, target))?;
//! if let Some(Event::Sent { status, .. }) = endpoint.wait_event(None)? {
//!     println!("{status}");
//! }
//! # Ok(())
//! # }
//! ```
//!
//! `examples/hello.rs` is a whole program.
//!
//! # Memory safety
//!
//! A key covers whole pages, and the module's cache keeps it valid after its registration has been
//! dropped. No borrow can describe that, so peers may write only into a [`Buffer`], which owns its
//! pages and never lends them as `&[u8]`.
//!
//! A write holds a counted reference to its source until its [`Event::Sent`] has been read. None of
//! this relies on a destructor: forgetting any value only leaks what it holds.
//!
//! # GPU memory
//!
//! An endpoint that is [opened with a GPU cache](Endpoint::open_with_gpu) also sends from
//! [`GpuMemory`], and lets peers write into it.
//!
//! # Failed writes
//!
//! The module never resends, since a write that failed may have arrived all the same. To learn
//! which, keep the write's [`Posted`], wait for [`Connection::has_recovered`], and then ask the
//! receiver. Its answer is final if it counts [`Endpoint::has_unread`] as well as the events that
//! it has read.
//!
//! # Refusals
//!
//! If the module refuses to attach, register or connect, the [`Error`] holds and prints its
//! [`Refusal`]: the cause, and the limit that was in the way.
//!
//! # Monitoring
//!
//! [`counters`] has what the module counts for an endpoint or a connection, and a [`snapshot`] has
//! every job of the node. [`history`] has the jobs that have ended, and [`watch`] tells of changes.
//!
//! # Lower layers
//!
//! [`raw`] has one call for each ioctl and checks nothing. [`sys`] is the C header.

#![warn(missing_docs)]

mod buffer;
mod config;
mod connection;
pub mod counters;
mod endpoint;
mod error;
mod event;
mod gpu;
pub mod history;
mod module;
mod port;
pub mod raw;
mod refusal;
mod registration;
pub mod snapshot;
pub mod status;
pub mod sys;
pub mod watch;
mod write;

pub use buffer::Buffer;
pub use config::Config;
pub use connection::{Connection, ConnectionId};
pub use endpoint::Endpoint;
pub use error::{Error, Result};
pub use event::{Event, Status};
pub use gpu::GpuMemory;
pub use module::{Capability, Module, Version};
pub use nix::errno::Errno;
pub use port::{Mtu, Peer, Port};
pub use refusal::{Refusal, RefusalCause};
pub use registration::{Exposed, Registration, RemoteBuffer, Source};
pub use write::{Batch, Posted, Write};
