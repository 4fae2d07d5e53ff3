//! The IPv4 packets that pass through the tunnel device.

use std::net::SocketAddrV4;

use etherparse::icmpv4::DestUnreachableHeader;
use etherparse::{Icmpv4Type, NetSlice, PacketBuilder, SlicedPacket, TransportSlice};

const HOPS: u8 = 64;
const ADDRESSES: std::ops::Range<usize> = 12..20;
const IP_CHECKSUM: usize = 10;
const TCP_CHECKSUM: usize = 16;
const FITS: &str = "a short packet can be built";

pub(super) enum Packet<'a> {
    Tcp(Tcp),
    Udp { from: SocketAddrV4, to: SocketAddrV4, payload: &'a [u8] },
    Echo,
}

#[derive(Clone, Copy)]
pub(super) struct Tcp {
    pub(super) from: SocketAddrV4,
    pub(super) to: SocketAddrV4,
    pub(super) sequence: u32,
    /// Whether the packet opens a connection: SYN without ACK.
    pub(super) is_first: bool,
}

impl<'a> Packet<'a> {
    pub(super) fn read(bytes: &'a [u8]) -> Option<Self> {
        let sliced = SlicedPacket::from_ip(bytes).ok()?;
        let NetSlice::Ipv4(ip) = sliced.net? else { return None };
        let from = |port| SocketAddrV4::new(ip.header().source_addr(), port);
        let to = |port| SocketAddrV4::new(ip.header().destination_addr(), port);
        match sliced.transport? {
            TransportSlice::Tcp(tcp) => Some(Self::Tcp(Tcp {
                from: from(tcp.source_port()),
                to: to(tcp.destination_port()),
                sequence: tcp.sequence_number(),
                is_first: tcp.syn() && !tcp.ack(),
            })),
            TransportSlice::Udp(udp) => Some(Self::Udp {
                from: from(udp.source_port()),
                to: to(udp.destination_port()),
                payload: udp.payload(),
            }),
            TransportSlice::Icmpv4(icmp) => {
                matches!(icmp.icmp_type(), Icmpv4Type::EchoRequest(_)).then_some(Self::Echo)
            }
            _ => None,
        }
    }
}

/// Rewrites a TCP packet's source and destination. Adjusts the checksums without reading the payload (RFC 1624).
pub(super) fn readdress(packet: &mut [u8], from: SocketAddrV4, to: SocketAddrV4) -> &[u8] {
    let tcp = usize::from(packet[0] & 0xf) * 4;
    let addresses = replace(&mut packet[ADDRESSES], &[from.ip().octets(), to.ip().octets()].concat());
    let ports = replace(&mut packet[tcp..tcp + 4], &[from.port(), to.port()].map(u16::to_be_bytes).concat());
    for (at, change) in [(IP_CHECKSUM, addresses), (tcp + TCP_CHECKSUM, addresses + ports)] {
        let mut sum = u32::from(!word(&packet[at..])) + change;
        while sum > 0xffff {
            sum = (sum & 0xffff) + (sum >> 16);
        }
        packet[at..at + 2].copy_from_slice(&(!(sum as u16)).to_be_bytes());
    }
    packet
}

/// Overwrites `field` with `new`. Returns what the change adds to a ones' complement checksum.
fn replace(field: &mut [u8], new: &[u8]) -> u32 {
    let pairs = field.chunks(2).zip(new.chunks(2));
    let change = pairs.map(|(old, new)| u32::from(!word(old)) + u32::from(word(new))).sum();
    field.copy_from_slice(new);
    change
}

fn word(bytes: &[u8]) -> u16 {
    u16::from_be_bytes([bytes[0], bytes[1]])
}

pub(super) fn refusal(first: &Tcp) -> Vec<u8> {
    let mut packet = Vec::new();
    PacketBuilder::ipv4(first.to.ip().octets(), first.from.ip().octets(), HOPS)
        .tcp(first.to.port(), first.from.port(), 0, 0)
        .rst()
        .ack(first.sequence.wrapping_add(1))
        .write(&mut packet, &[])
        .expect(FITS);
    packet
}

pub(super) fn datagram(from: SocketAddrV4, to: SocketAddrV4, payload: &[u8]) -> Vec<u8> {
    let mut packet = Vec::new();
    PacketBuilder::ipv4(from.ip().octets(), to.ip().octets(), HOPS)
        .udp(from.port(), to.port())
        .write(&mut packet, payload)
        .expect(FITS);
    packet
}

pub(super) fn prohibited(refused: &[u8]) -> Vec<u8> {
    let sender = [refused[12], refused[13], refused[14], refused[15]];
    let mut packet = Vec::new();
    PacketBuilder::ipv4(super::PEER.octets(), sender, HOPS)
        .icmpv4(Icmpv4Type::DestinationUnreachable(DestUnreachableHeader::FilterProhibited))
        .write(&mut packet, &refused[..refused.len().min(128)])
        .expect(FITS);
    packet
}
