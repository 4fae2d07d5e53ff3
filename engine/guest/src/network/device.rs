//! Sets up the tunnel device and the loopback interface, as the `ip` command would.

use std::ffi::CStr;
use std::fs::{self, File};
use std::io;
use std::net::Ipv4Addr;

use libc::{__c_anonymous_ifr_ifru as Value, c_char, c_short};
use rustix::net::{AddressFamily, SocketType, socket};

use crate::kernel::ioctl;

const NAME: &CStr = c"belay0";
const NETMASK: Ipv4Addr = Ipv4Addr::new(255, 254, 0, 0);
/// Large, because each packet passes through the guest agent, so fewer packets cost less.
pub(super) const MTU: usize = 65_520;

const UP: Value = Value { ifru_flags: (libc::IFF_UP | libc::IFF_RUNNING) as c_short };

pub(super) fn raise_loopback() -> io::Result<()> {
    let control = socket(AddressFamily::INET, SocketType::DGRAM, None)?;
    // SAFETY: the request takes a `struct ifreq` with flags.
    unsafe { ioctl(&control, libc::SIOCSIFFLAGS, &mut request(c"lo", UP)) }.map(drop)
}

pub(super) fn create(own: Ipv4Addr) -> io::Result<File> {
    let device = File::options().read(true).write(true).open("/dev/net/tun")?;
    let control = socket(AddressFamily::INET, SocketType::DGRAM, None)?;
    raise_loopback()?;
    let kind = Value { ifru_flags: (libc::IFF_TUN | libc::IFF_NO_PI) as c_short };
    // SAFETY: the request takes a `struct ifreq` with flags.
    unsafe { ioctl(&device, libc::TUNSETIFF, &mut request(NAME, kind)) }?;
    // Disable IPv6, because programs that see an IPv6 address try it first.
    // This fails where the kernel has no IPv6.
    let _ = fs::write(format!("/proc/sys/net/ipv6/conf/{}/disable_ipv6", NAME.to_string_lossy()), "1");
    for (setting, value) in [
        (libc::SIOCSIFADDR, Value { ifru_addr: address(own) }),
        (libc::SIOCSIFNETMASK, Value { ifru_netmask: address(NETMASK) }),
        (libc::SIOCSIFMTU, Value { ifru_mtu: MTU as _ }),
        (libc::SIOCSIFFLAGS, UP),
    ] {
        // SAFETY: each request takes a `struct ifreq`, and reads the field that the list above pairs it with.
        unsafe { ioctl(&control, setting, &mut request(NAME, value)) }?;
    }
    // SAFETY: `rtentry` holds only numbers and pointers, for which zero is valid.
    let mut route: libc::rtentry = unsafe { std::mem::zeroed() };
    (route.rt_dst, route.rt_genmask) = (address(Ipv4Addr::UNSPECIFIED), address(Ipv4Addr::UNSPECIFIED));
    (route.rt_gateway, route.rt_flags) = (address(super::PEER), libc::RTF_UP | libc::RTF_GATEWAY);
    // SAFETY: the request takes a `struct rtentry`, whose device may be null.
    unsafe { ioctl(&control, libc::SIOCADDRT, &mut route) }?;
    Ok(device)
}

fn request(name: &CStr, value: Value) -> libc::ifreq {
    let letter = |index| name.to_bytes().get(index).map_or(0, |&byte| byte as c_char);
    libc::ifreq { ifr_name: std::array::from_fn(letter), ifr_ifru: value }
}

fn address(address: Ipv4Addr) -> libc::sockaddr {
    // The first two bytes are the port, which stays zero.
    let mut data = [0; 14];
    data[2..6].copy_from_slice(&address.octets().map(|byte| byte as c_char));
    libc::sockaddr { sa_family: libc::AF_INET as _, sa_data: data }
}
