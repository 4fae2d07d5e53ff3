//! Decides which connections a machine may make. This module does no DNS lookups and opens no connections.

use std::fmt;
use std::net::{IpAddr, Ipv4Addr};

use ipnet::IpNet;
use serde::{Deserialize, Serialize};

use crate::target::{Destination, Host, Hosts, Target};

/// Loopback, private, link-local and shared addresses, and those that belong to no single host, such as multicast.
const INTERNAL: [&str; 17] = [
    "0.0.0.0/8",
    "10.0.0.0/8",
    "100.64.0.0/10",
    "127.0.0.0/8",
    "169.254.0.0/16",
    "172.16.0.0/12",
    "192.0.0.0/24",
    "192.168.0.0/16",
    "198.18.0.0/15",
    "224.0.0.0/3",
    "::/96",
    "64:ff9b:1::/48",
    "2001::/32",
    "fc00::/7",
    "fe80::/10",
    "fec0::/10",
    "ff00::/8",
];

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Rule {
    pub target: Target,
    pub allowed: bool,
    /// The preset that the rule came from.
    pub preset: Option<String>,
}

/// A machine's network rules. The narrowest rule that matches a destination decides. If none matches, it is refused.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Policy(Vec<Rule>);

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Refusal {
    NotAllowed,
    /// The name is allowed, but resolves to this address, which is not.
    Address(IpAddr),
    /// A request on the connection is for this other host, which is not allowed.
    OtherHost(Host),
    /// A request on the connection cannot be parsed well enough to tell which host it is for.
    Unreadable,
}

impl Rule {
    /// The rule's target, as it is written after `--allow`.
    pub fn target(&self) -> String {
        self.target.to_string()
    }
}

impl Policy {
    pub fn rules(&self) -> &[Rule] {
        &self.0
    }

    /// A policy that allows only `targets`, each written as after `--allow`.
    pub fn allowing(targets: &[String]) -> belay_base::error::Result<Self> {
        let rule = |text: &String| Ok(Rule { target: text.parse()?, allowed: true, preset: None });
        targets.iter().map(rule).collect::<belay_base::error::Result<_>>().map(Self)
    }

    /// Checks whether a connection may be attempted. For a name, this decides whether the name may be looked up.
    pub fn check(&self, destination: &Destination) -> Result<(), Refusal> {
        match (self.deciding(destination), &destination.host) {
            (Some(rule), Host::Address(address))
                if rule.target.hosts == Hosts::Public && is_internal(*address) =>
            {
                Err(Refusal::NotAllowed)
            }
            (Some(rule), _) if rule.allowed => Ok(()),
            _ => Err(Refusal::NotAllowed),
        }
    }

    /// Checks whether a connection may go to `address`, which an allowed name has resolved to.
    pub fn check_resolved(&self, address: IpAddr, port: u16) -> Result<(), Refusal> {
        let address = address.to_canonical();
        let is_allowed = self.for_address(address, port).unwrap_or_else(|| !is_internal(address));
        if is_allowed { Ok(()) } else { Err(Refusal::Address(address)) }
    }

    /// Whether a request for `named` may be sent on a connection to `destination`.
    pub fn check_named(&self, destination: &Destination, named: &Destination) -> Result<(), Refusal> {
        // Allowing an address allows every name that is served there, except names that a rule denies.
        let is_allowed = named.host == destination.host
            || self.check(named).is_ok()
            || matches!(destination.host, Host::Address(_))
                && self.deciding(named).is_none_or(|rule| rule.allowed || rule.target.hosts == Hosts::Public);
        if is_allowed { Ok(()) } else { Err(Refusal::OtherHost(named.host.clone())) }
    }

    /// Whether the rules for addresses and ranges allow `address`. `None` if no such rule matches.
    pub(crate) fn for_address(&self, address: IpAddr, port: u16) -> Option<bool> {
        let rule = self.deciding(&Destination { host: Host::Address(address), port });
        rule.filter(|rule| rule.target.hosts != Hosts::Public).map(|rule| rule.allowed)
    }

    fn deciding(&self, destination: &Destination) -> Option<&Rule> {
        let has = |rule: &&Rule| {
            rule.target.hosts.has(&destination.host)
                && rule.target.port.is_none_or(|port| port == destination.port)
        };
        self.0.iter().filter(has).max_by_key(|rule| rule.target.narrowness())
    }
}

impl Policy {
    /// Removes the rules in `added`, and puts back the rules of `before` that they replaced.
    pub fn withdraw(&mut self, added: &[Rule], before: &Self) {
        self.0.retain(|rule| !added.contains(rule));
        let was_replaced = |old: &&Rule| added.iter().any(|rule| rule.target.hosts == old.target.hosts);
        let replaced: Vec<Rule> =
            before.0.iter().filter(was_replaced).filter(|old| !self.0.contains(old)).cloned().collect();
        self.0.extend(replaced);
    }
}

impl Extend<Rule> for Policy {
    /// Adds rules. A deny rule replaces every rule that it covers. An allow rule replaces only rules for exactly the
    /// same hosts, so it keeps deny rules for a narrower set of hosts.
    fn extend<T: IntoIterator<Item = Rule>>(&mut self, rules: T) {
        for rule in rules {
            let Target { hosts, port } = &rule.target;
            self.0.retain(|Rule { target: old, .. }| {
                let has_hosts = if rule.allowed { *hosts == old.hosts } else { hosts.covers(&old.hosts) };
                !(has_hosts && (port.is_none() || *port == old.port))
            });
            self.0.push(rule);
        }
    }
}

fn is_internal(address: IpAddr) -> bool {
    let embedded = |high: u16, low: u16| Ipv4Addr::from_bits(u32::from(high) << 16 | u32::from(low)).into();
    let address = match address.to_canonical() {
        IpAddr::V6(address) => match address.segments() {
            // NAT64 and 6to4 addresses lead to the IPv4 address that is embedded in them.
            [0x64, 0xff9b, 0, 0, 0, 0, high, low] | [0x2002, high, low, ..] => embedded(high, low),
            _ => address.into(),
        },
        address => address,
    };
    INTERNAL.iter().any(|range| range.parse::<IpNet>().is_ok_and(|range| range.contains(&address)))
}

impl Refusal {
    /// The target to allow so that this refusal does not happen again.
    pub fn remedy(&self, destination: &Destination) -> Option<Target> {
        let host = match self {
            Self::NotAllowed => destination.host.clone(),
            Self::Address(address) => Host::Address(*address),
            Self::OtherHost(host) => host.clone(),
            Self::Unreadable => return None,
        };
        Some(Destination { host, port: destination.port }.target())
    }
}

impl fmt::Display for Refusal {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::NotAllowed => formatter.write_str("it is not allowed"),
            Self::Address(address) => write!(formatter, "it resolves to {address}, which is not allowed"),
            Self::OtherHost(host) => write!(formatter, "the request is for {host}, which is not allowed"),
            Self::Unreadable => formatter.write_str(
                "the request does not show which host it is for, so the address must be allowed too",
            ),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::target::split_port;

    /// Parses a list of rules. A rule that begins with `!` is a deny rule.
    fn policy(rules: &str) -> Policy {
        let rule = |text: &str| Rule {
            target: text.trim_start_matches('!').parse().unwrap(),
            allowed: !text.starts_with('!'),
            preset: None,
        };
        let mut policy = Policy::default();
        policy.extend(rules.split_whitespace().map(rule));
        // Convert to JSON and back, to check that a stored policy means the same.
        serde_json::from_str(&serde_json::to_string(&policy).unwrap()).unwrap()
    }

    fn destination(text: &str) -> Destination {
        let (host, port) = split_port(text);
        Destination { host: Host::parse(host).unwrap(), port: port.map_or(443, |port| port.parse().unwrap()) }
    }

    #[track_caller]
    fn check(rules: &str, allowed: &str, refused: &str) {
        for (list, expected) in [(allowed, true), (refused, false)] {
            for text in list.split_whitespace() {
                assert_eq!(policy(rules).check(&destination(text)).is_ok(), expected, "{text} under {rules}");
            }
        }
    }

    #[test]
    fn names_wildcards_ports_and_ranges_match_what_they_say_and_no_more() {
        check("", "", "a.test 192.0.2.1");
        check("A.Test.", "a.test:1 A.TEST.:80", "b.a.test aa.test a.test.evil 192.0.2.1");
        check("a.test:80", "a.test:80", "a.test:443");
        check("*.a.test", "b.a.test c.b.a.test", "a.test ba.test");
        check(
            "192.0.2.77/24:22 2001:db8::/32",
            "192.0.2.1:22 [2001:db8::1]:5",
            "192.0.2.1:23 192.0.3.1:22 a.test:22",
        );
        check(
            "[::1]:80 host.internal:5432",
            "[::1]:80 127.0.0.1:5432 [::ffff:127.0.0.1]:5432",
            "[::1]:81 127.0.0.2:5432",
        );
        check("public.", "public.", "a.test");
    }

    #[test]
    fn the_narrowest_rule_decides_and_a_denial_takes_back_what_it_covers() {
        check("*.a.test !b.a.test", "c.a.test", "b.a.test");
        check("!b.a.test *.a.test public", "c.a.test d.test", "b.a.test");
        check("b.a.test:80 *.c.a.test !*.a.test", "", "b.a.test:80 d.c.a.test");
        check("a.test !a.test:80", "a.test:443", "a.test:80");
        check("a.test !a.test:80 a.test", "a.test:80", "");
        check("a.test public !public", "a.test", "b.test 192.0.2.1");
        check("10.0.0.0/8 !10.1.0.0/16", "10.2.0.1", "10.1.0.1");
    }

    #[test]
    fn internal_addresses_need_a_rule_of_their_own_however_they_are_spelled() {
        let internal = "0.0.0.0 127.0.0.1 127.9.9.9 10.1.2.3 172.31.0.1 192.168.1.1 169.254.1.1 100.64.0.1 224.0.0.1 \
            255.255.255.255 :: ::1 fe80::1 fd00::1 ff02::1 ::ffff:10.0.0.1 ::127.0.0.1 64:ff9b::7f00:1 2002:a00:1::";
        check("public", "a.test 192.0.2.1 172.32.0.1 2001:db8::1 64:ff9b::c000:201", internal);
        for address in internal.split_whitespace().map(|text| text.parse::<IpAddr>().unwrap()) {
            let refusal = Err(Refusal::Address(address.to_canonical()));
            assert_eq!(policy("public a.test").check_resolved(address, 80), refusal);
            assert_eq!(policy(&address.to_string()).check_resolved(address, 80), Ok(()));
        }
        let outside = "192.0.2.1".parse().unwrap();
        assert_eq!(policy("a.test").check_resolved(outside, 80), Ok(()));
        assert!(policy("a.test !192.0.2.0/24").check_resolved(outside, 80).is_err());
    }

    #[test]
    fn a_request_may_name_only_what_could_be_reached_anyway() {
        let may = |rules, to, named| policy(rules).check_named(&destination(to), &destination(named)).is_ok();
        assert!(may("a.test", "a.test", "A.test."));
        assert!(may("a.test b.test", "a.test", "b.test"));
        assert!(!may("a.test 127.0.0.1", "a.test", "b.test"));
        assert!(may("192.0.2.1", "192.0.2.1", "b.test"));
        assert!(!may("public !b.test", "192.0.2.1", "b.test"));
    }

    #[test]
    fn what_is_not_a_host_is_an_error() {
        for text in [
            "",
            "*",
            "*.",
            "a.*.test",
            "https://a.test/",
            "a.test:0",
            "a.test:65536",
            "a b",
            "127.1",
            "0x7f000001",
            "10.0.0.0/33",
            "*.1.2.3.4",
            "a\u{1b}",
        ] {
            assert!(text.parse::<Target>().is_err(), "{text:?}");
        }
    }
}
