// SPDX-License-Identifier: GPL-2.0

//! Local and remote addresses, and finding the local ones in sysfs.

use std::{
    fs, io,
    net::{IpAddr, Ipv6Addr},
    path::Path,
};

const SYSFS_CLASSES: &str = "/sys/class";

/// The most that RoCE v2 adds to a payload: IPv6, UDP, transport headers and the checksum.
const ROCE_OVERHEAD: u32 = 96;

/// An empty entry of an InfiniBand port still shows the default subnet prefix.
const EMPTY_INFINIBAND_GID: Ipv6Addr = Ipv6Addr::new(0xfe80, 0, 0, 0, 0, 0, 0, 0);

/// The largest payload of one packet, with InfiniBand's code as its value.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[allow(missing_docs)]
pub enum Mtu {
    Bytes256 = 1,
    Bytes512 = 2,
    Bytes1024 = 3,
    Bytes2048 = 4,
    Bytes4096 = 5,
}

impl Mtu {
    const ALL: [Self; 5] = [
        Self::Bytes256,
        Self::Bytes512,
        Self::Bytes1024,
        Self::Bytes2048,
        Self::Bytes4096,
    ];

    /// The size in bytes.
    pub fn bytes(self) -> u32 {
        128 << self as u32
    }

    fn for_ethernet(interface_mtu: u32) -> Option<Self> {
        let fits = |mtu: &Self| mtu.bytes() + ROCE_OVERHEAD <= interface_mtu;
        Self::ALL.into_iter().rfind(fits)
    }
}

/// One address of a port of a local RDMA device.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Port {
    /// The RDMA device, such as `rxe0`.
    pub device: String,
    /// The port of that device, from 1.
    pub number: u8,
    /// Where `gid` is in the port's table.
    pub gid_index: u8,
    /// On RoCE this is the IP address, with IPv4 mapped into IPv6.
    pub gid: Ipv6Addr,
    /// The LID on InfiniBand, and `None` on RoCE.
    pub lid: Option<u16>,
    /// The MTU to offer. Sysfs does not give InfiniBand's, which is taken to be 2048.
    pub mtu: Mtu,
    /// The network interface of a RoCE address.
    pub interface: Option<String>,
}

impl Port {
    /// Finds the RoCE v2 port that has this local IP address.
    ///
    /// A link-local address can be on several interfaces; choose from [`Port::all`] then.
    pub fn find(address: IpAddr) -> io::Result<Self> {
        let found = Self::all()?.into_iter().find(|port| port.has(address));
        found.ok_or_else(|| {
            let message = format!("no RDMA device has the address {address}");
            io::Error::new(io::ErrorKind::NotFound, message)
        })
    }

    /// Every RoCE v2 and InfiniBand address, ordered by device, port and GID index.
    pub fn all() -> io::Result<Vec<Self>> {
        scan(Path::new(SYSFS_CLASSES))
    }

    /// Whether this is the port's IP address.
    pub fn has(&self, address: IpAddr) -> bool {
        self.ip() == Some(address.to_canonical())
    }

    /// The IP address of a RoCE port.
    pub fn ip(&self) -> Option<IpAddr> {
        self.lid.is_none().then(|| self.gid.to_canonical())
    }

    /// This port as others address it.
    pub fn as_peer(&self) -> Peer {
        Peer {
            gid: self.gid,
            lid: self.lid,
            mtu: self.mtu,
        }
    }
}

/// A remote port.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Peer {
    /// On RoCE this is the IP address, with IPv4 mapped into IPv6.
    pub gid: Ipv6Addr,
    /// The LID on InfiniBand, and `None` on RoCE.
    pub lid: Option<u16>,
    /// The MTU that it offers. A connection uses the lower of the two, and both ends must agree.
    pub mtu: Mtu,
}

impl Peer {
    /// The length of [`Peer::to_bytes`].
    pub const ENCODED_LEN: usize = 19;

    /// The RoCE port at this address.
    pub fn roce(address: IpAddr, mtu: Mtu) -> Self {
        let gid = match address {
            IpAddr::V4(address) => address.to_ipv6_mapped(),
            IpAddr::V6(address) => address,
        };
        Self {
            gid,
            lid: None,
            mtu,
        }
    }

    /// A form to send to another node.
    pub fn to_bytes(self) -> [u8; Self::ENCODED_LEN] {
        let mut bytes = [0; Self::ENCODED_LEN];
        bytes[..16].copy_from_slice(&self.gid.octets());
        bytes[16..18].copy_from_slice(&self.lid.unwrap_or(0).to_be_bytes());
        bytes[18] = self.mtu as u8;
        bytes
    }

    /// Reverses [`Peer::to_bytes`], or gives `None` if it cannot have made these bytes.
    pub fn from_bytes(bytes: [u8; Self::ENCODED_LEN]) -> Option<Self> {
        let [gid @ .., lid_high, lid_low, mtu] = bytes;
        Some(Self {
            gid: gid.into(),
            lid: Some(u16::from_be_bytes([lid_high, lid_low])).filter(|&lid| lid != 0),
            mtu: Mtu::ALL.into_iter().find(|&known| known as u8 == mtu)?,
        })
    }
}

fn scan(classes: &Path) -> io::Result<Vec<Port>> {
    let mut ports = Vec::new();
    let devices = classes.join("infiniband");
    for device in names(&devices)? {
        let numbers = devices.join(&device).join("ports");
        for number in names(&numbers)? {
            for index in names(&numbers.join(&number).join("gids"))? {
                ports.extend(read_port(classes, &device, &number, &index));
            }
        }
    }
    ports.sort_by_cached_key(|port| (port.device.clone(), port.number, port.gid_index));
    Ok(ports)
}

/// The entries of a directory. One that is missing, like that of a device just removed, has none.
fn names(directory: &Path) -> io::Result<Vec<String>> {
    match fs::read_dir(directory) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(Vec::new()),
        entries => entries?
            .map(|entry| Ok(entry?.file_name().to_string_lossy().into_owned()))
            .collect(),
    }
}

/// Gives `None` for an entry of the GID table that is empty or of no use to the module.
fn read_port(classes: &Path, device: &str, number: &str, index: &str) -> Option<Port> {
    let gid_index = index.parse().ok()?;
    let directory = classes.join(format!("infiniband/{device}/ports/{number}"));
    let attribute = |name: &str| read_line(&directory.join(name));

    let gid: Ipv6Addr = attribute(&format!("gids/{index}"))?.parse().ok()?;
    if gid.is_unspecified() || gid == EMPTY_INFINIBAND_GID {
        return None;
    }
    let (lid, mtu, interface) = if attribute("link_layer")? == "Ethernet" {
        if attribute(&format!("gid_attrs/types/{index}"))? != "RoCE v2" {
            return None;
        }
        let interface = attribute(&format!("gid_attrs/ndevs/{index}"))?;
        let mtu = read_line(&classes.join(format!("net/{interface}/mtu")))?;
        (None, Mtu::for_ethernet(mtu.parse().ok()?)?, Some(interface))
    } else {
        let lid = u16::from_str_radix(attribute("lid")?.strip_prefix("0x")?, 16).ok()?;
        (Some(lid), Mtu::Bytes2048, None)
    };
    Some(Port {
        device: device.to_owned(),
        number: number.parse().ok()?,
        gid_index,
        gid,
        lid,
        mtu,
        interface,
    })
}

fn read_line(path: &Path) -> Option<String> {
    Some(fs::read_to_string(path).ok()?.trim_end().to_owned())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn scan_keeps_the_usable_entries() {
        let root = std::env::temp_dir().join(format!("rv-sysfs-{}", std::process::id()));
        let put = |path: &str, text: &str| {
            let path = root.join(path);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, format!("{text}\n")).unwrap();
        };
        let roce = |name: &str, text| put(&format!("infiniband/roce0/ports/2/{name}"), text);
        let ib = |name: &str, text| put(&format!("infiniband/ib0/ports/1/{name}"), text);
        put("net/eth0/mtu", "1500");
        roce("link_layer", "Ethernet");
        roce("gids/0", "0000:0000:0000:0000:0000:0000:0000:0000");
        for (index, kind) in [(2, "IB/RoCE v1"), (3, "RoCE v2")] {
            let gid = "0000:0000:0000:0000:0000:ffff:c000:0201";
            roce(&format!("gids/{index}"), gid);
            roce(&format!("gid_attrs/types/{index}"), kind);
            roce(&format!("gid_attrs/ndevs/{index}"), "eth0");
        }
        ib("link_layer", "InfiniBand");
        ib("lid", "0x1a");
        ib("gids/0", "fe80:0000:0000:0000:0011:7501:0170:0001");
        ib("gids/1", "fe80:0000:0000:0000:0000:0000:0000:0000");

        let ports = scan(&root).unwrap();
        fs::remove_dir_all(&root).unwrap();
        let [ib, roce] = ports.as_slice() else {
            panic!("{ports:?}");
        };
        assert_eq!((ib.lid, ib.gid_index, ib.ip()), (Some(26), 0, None));
        assert_eq!((roce.number, roce.gid_index), (2, 3));
        assert_eq!(roce.mtu, Mtu::Bytes1024);
        assert!(roce.has("192.0.2.1".parse().unwrap()));
    }

    #[test]
    fn a_peer_survives_encoding() {
        let roce = Peer::roce("192.0.2.7".parse().unwrap(), Mtu::Bytes4096);
        let ib = Peer {
            lid: Some(0x1234),
            ..roce
        };
        assert_eq!(Peer::from_bytes(roce.to_bytes()), Some(roce));
        assert_eq!(Peer::from_bytes(ib.to_bytes()), Some(ib));
        assert_eq!(Peer::from_bytes([0; Peer::ENCODED_LEN]), None);
    }
}
