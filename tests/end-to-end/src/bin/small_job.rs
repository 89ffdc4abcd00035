// SPDX-License-Identifier: GPL-2.0

//! `rv-small-job MODE ADDRESS [ARGUMENT]`: a single rank on a local address. It prints "ready" once
//! it has done what its mode says, and stays until it is killed.
//!
//! | Mode | |
//! |---|---|
//! | `alone` | Pins 64 KiB, and prints the error of registering 4,000,000 bytes |
//! | `cache` | Pins 64 KiB in USER mode |
//! | `listen` | Joins the job of one `call`, and ends with that process |
//! | `call PEER` | Writes to it for ever. Like PSM3, it does not give up when its lanes have failed. |
//! | `repeat COUNT` | Starts and ends so many jobs, and exits |

use rv::{
    Buffer, Config, Connection, Endpoint, Peer, Port, RemoteBuffer, Write, raw,
    sys::{RV_RDMA_MODE_USER, rv_mem_params_in},
};
use std::{
    error::Error,
    io::{ErrorKind, Read, Write as _},
    net::{TcpListener, TcpStream},
    thread::{park, sleep},
    time::Duration,
};

type Result<T> = std::result::Result<T, Box<dyn Error>>;

const TCP_PORT: u16 = 7001;
const PINNED: usize = 64 << 10;
const WRITE_SIZE: usize = 16 << 10;
const PAUSE: Duration = Duration::from_millis(20);

fn main() -> Result<()> {
    // The program's own name need not be UTF-8.
    let arguments = std::env::args_os().skip(1);
    let arguments = Vec::from_iter(arguments.map(|word| word.to_string_lossy().into_owned()));
    let port = |address: &str| -> Result<Port> { Ok(Port::find(address.parse()?)?) };
    let own_job = Config::new(&std::process::id().to_be_bytes());
    match Vec::from_iter(arguments.iter().map(String::as_str))[..] {
        ["alone", address] => alone(&Endpoint::open(&port(address)?, &own_job)?),
        ["cache", address] => cache(&port(address)?),
        ["listen", address] => listen(&port(address)?, address),
        ["call", address, peer] => call(&port(address)?, peer),
        ["repeat", address, count] => {
            let port = port(address)?;
            Ok((0..count.parse()?)
                .try_for_each(|_: u32| Endpoint::open(&port, &own_job).map(drop))?)
        }
        _ => Err("usage: rv-small-job alone|cache|listen|call|repeat ADDRESS [ARGUMENT]".into()),
    }
}

fn stay() -> ! {
    println!("ready");
    loop {
        park();
    }
}

fn alone(endpoint: &Endpoint) -> Result<()> {
    let (small, large) = (Buffer::new(PINNED)?, Buffer::new(4_000_000)?);
    let _pinned = endpoint.register(&small)?;
    let error = endpoint.register(&large).err();
    println!("{}", error.ok_or("it was not refused")?);
    stay()
}

fn cache(port: &Port) -> Result<()> {
    let pd = verbs::Context::open(&port.device)?.alloc_pd()?;
    let (file, buffer) = (rv_fixture::open(), Buffer::new(PINNED)?);
    let mut params = raw::attach_params(port, &Config::new(&[]))?;
    params.rdma_mode = RV_RDMA_MODE_USER as u8;
    file.attach(params)?;
    let input = rv_mem_params_in {
        ibv_pd_handle: pd.handle(),
        cmd_fd_int: pd.context().command_fd() as u32,
        addr: buffer.as_ptr() as u64,
        length: PINNED as u64,
        ..Default::default()
    };
    rv_fixture::reg_mem(&file, input)?;
    stay()
}

/// Its lanes give up soon after they have broken.
fn join(port: &Port) -> Result<Endpoint> {
    let config = Config {
        reconnect_timeout: Duration::from_secs(3),
        ..Config::new(b"small job")
    };
    Ok(Endpoint::open(port, &config)?)
}

fn swap<const N: usize>(stream: &mut TcpStream, mut bytes: [u8; N]) -> Result<[u8; N]> {
    stream.write_all(&bytes)?;
    stream.read_exact(&mut bytes)?;
    Ok(bytes)
}

/// Gives the other end's buffer too.
fn connect(
    endpoint: &Endpoint,
    stream: &mut TcpStream,
    own: RemoteBuffer,
) -> Result<(Connection, RemoteBuffer)> {
    let peer = Peer::from_bytes(swap(stream, endpoint.port().as_peer().to_bytes())?);
    let connection = endpoint.create_connection(&peer.ok_or("the peer is malformed")?)?;
    // This also says that the other end has created its side.
    let target = RemoteBuffer::from_bytes(swap(stream, own.to_bytes())?);
    connection.connect()?;
    connection.wait_connected(Duration::from_secs(90))?;
    Ok((connection, target))
}

fn listen(port: &Port, address: &str) -> Result<()> {
    let listener = TcpListener::bind((address, TCP_PORT))?;
    println!("ready");
    let (mut stream, endpoint) = (listener.accept()?.0, join(port)?);
    let buffer = Buffer::new(WRITE_SIZE)?;
    let exposed = endpoint.expose(&buffer)?;
    let _connection = connect(&endpoint, &mut stream, exposed.remote())?;
    stream.set_nonblocking(true)?;
    while matches!(stream.read(&mut [0]), Err(error) if error.kind() == ErrorKind::WouldBlock) {
        endpoint.wait_event(Some(10 * PAUSE))?;
    }
    Ok(())
}

fn call(port: &Port, peer: &str) -> Result<()> {
    let (mut stream, endpoint) = (TcpStream::connect((peer, TCP_PORT))?, join(port)?);
    let buffer = Buffer::new(WRITE_SIZE)?;
    let source = endpoint.expose(&buffer)?;
    let (connection, target) = connect(&endpoint, &mut stream, source.remote())?;
    println!("ready");
    loop {
        if endpoint
            .post(&Write::new(&connection, &source, target))
            .is_ok()
        {
            endpoint.wait_event(None)?;
        }
        sleep(PAUSE);
    }
}
