//! The guest's name server. It does no real lookups: each name gets a made-up address that stands for the name.

use std::collections::HashMap;
use std::net::Ipv4Addr;

use simple_dns::rdata::RData;
use simple_dns::{CLASS, Packet, PacketFlag, QTYPE, RCODE, ResourceRecord, TYPE};

/// The first made-up address. They come from the range reserved for benchmarks (RFC 2544), which no real host uses,
/// without its first 256 addresses.
const FIRST: u32 = Ipv4Addr::new(198, 18, 1, 0).to_bits();
const COUNT: usize = (1 << 17) - 256;
const SECONDS_TO_LIVE: u32 = 60;

#[derive(Default)]
pub(super) struct Names {
    by_index: Vec<String>,
    indices: HashMap<String, usize>,
    given: usize,
}

impl Names {
    /// Returns the name that `address` stands for, or the address as text if it stands for none.
    pub(super) fn host_at(&self, address: Ipv4Addr) -> String {
        let name = address.to_bits().checked_sub(FIRST).and_then(|index| self.by_index.get(index as usize));
        name.cloned().unwrap_or_else(|| address.to_string())
    }

    pub(super) fn answer(&mut self, query: &[u8]) -> Option<Vec<u8>> {
        let query = Packet::parse(query).ok()?;
        let question = query.questions.first()?;
        let name = question.qname.to_string().to_ascii_lowercase();
        let mut reply = Packet::new_reply(query.id());
        reply.set_flags(PacketFlag::RECURSION_DESIRED | PacketFlag::RECURSION_AVAILABLE);
        reply.questions.push(question.clone());
        if [".in-addr.arpa", ".ip6.arpa", ".invalid"].iter().any(|ending| name.ends_with(ending)) {
            *reply.rcode_mut() = RCODE::NameError;
        } else if question.qtype == QTYPE::TYPE(TYPE::A) {
            let address = RData::A(self.address_of(name).into());
            reply.answers.push(ResourceRecord::new(
                question.qname.clone(),
                CLASS::IN,
                SECONDS_TO_LIVE,
                address,
            ));
        }
        reply.build_bytes_vec_compressed().ok()
    }

    fn address_of(&mut self, name: String) -> Ipv4Addr {
        let is_own = name.as_bytes().eq_ignore_ascii_case(rustix::system::uname().nodename().to_bytes());
        if is_own || name.rsplit('.').next() == Some("localhost") {
            return Ipv4Addr::LOCALHOST;
        }
        let index = self.indices.get(&name).copied().unwrap_or_else(|| {
            let index = self.given % COUNT;
            self.given += 1;
            match self.by_index.get_mut(index) {
                Some(oldest) => drop(self.indices.remove(&std::mem::replace(oldest, name.clone()))),
                None => self.by_index.push(name.clone()),
            }
            self.indices.insert(name, index);
            index
        });
        Ipv4Addr::from_bits(FIRST + index as u32)
    }
}
