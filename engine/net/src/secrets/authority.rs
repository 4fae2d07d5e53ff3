//! A sandbox's own certificate authority, which can vouch only for the hosts that have secrets.

use std::net::{Ipv4Addr, Ipv6Addr};
use std::path::PathBuf;
use std::sync::Arc;

use base64::Engine as _;
use base64::engine::general_purpose::STANDARD;
use belay_base::error::{Error, ErrorKind, Result};
use rcgen::{
    BasicConstraints, CertificateParams, CertifiedIssuer, CidrSubnet, DnType, ExtendedKeyUsagePurpose,
    GeneralSubtree, IsCa, KeyPair, KeyUsagePurpose, NameConstraints,
};
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::{ClientConfig, RootCertStore, ServerConfig};

use super::Secrets;
use crate::cryptography;
use crate::target::{HOST_ALIAS, Hosts};

/// The only protocol that the relay speaks.
const HTTP_1: &[u8] = b"http/1.1";

pub struct Authority {
    issuer: CertifiedIssuer<'static, KeyPair>,
    /// The authorities that the host trusts.
    roots: Vec<CertificateDer<'static>>,
    /// Verifies the real servers against those roots.
    pub(super) client: Arc<ClientConfig>,
}

fn failed(error: impl std::fmt::Display) -> Error {
    Error::new(ErrorKind::Io, format!("cannot make a certificate: {error}"))
}

pub fn new_key() -> Result<String> {
    KeyPair::generate().map(|key| key.serialize_pem()).map_err(failed)
}

impl Authority {
    /// The host's roots are the system's, and those in the files and directories `certificates`.
    ///
    /// The name and the key never change, so a program that has read an earlier certificate goes on working.
    pub fn new(secrets: &Secrets, certificates: &[PathBuf]) -> Result<Self> {
        let mut own = CertificateParams::default();
        own.distinguished_name.push(DnType::CommonName, "belay sandbox authority");
        own.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
        own.key_usages = vec![KeyUsagePurpose::KeyCertSign, KeyUsagePurpose::CrlSign];
        own.name_constraints = Some(constraints(secrets));
        let key = KeyPair::from_pem(&secrets.authority_key).map_err(failed)?;

        let mut roots = rustls_native_certs::load_native_certs().certs;
        for path in certificates {
            let (file, directory) = if path.is_dir() { (None, Some(&**path)) } else { (Some(&**path), None) };
            let found = rustls_native_certs::load_certs_from_paths(file, directory).certs;
            roots.extend(Vec::from_iter(found.into_iter().filter(|own| !roots.contains(own))));
        }
        let mut store = RootCertStore::empty();
        store.add_parsable_certificates(roots.iter().cloned());
        let client = ClientConfig::builder_with_provider(cryptography())
            .with_safe_default_protocol_versions()
            .map_err(failed)?;
        let mut client = client.with_root_certificates(store).with_no_client_auth();
        client.alpn_protocols = vec![HTTP_1.to_vec()];
        Ok(Self {
            issuer: CertifiedIssuer::self_signed(own, key).map_err(failed)?,
            roots,
            client: client.into(),
        })
    }

    /// This authority and the host's roots in PEM, for the sandbox's programs to trust.
    pub fn bundle(&self) -> String {
        let pem = |certificate: &CertificateDer| {
            let lines = Vec::from_iter(certificate.chunks(48).map(|line| STANDARD.encode(line)));
            format!("-----BEGIN CERTIFICATE-----\n{}\n-----END CERTIFICATE-----\n", lines.join("\n"))
        };
        [self.issuer.der()].into_iter().chain(&self.roots).map(pem).collect()
    }

    /// Settings to answer as the host `name`. Python 3.13 needs the key identifiers and the usages.
    pub(super) fn server(&self, name: &str) -> Result<Arc<ServerConfig>> {
        let mut own = CertificateParams::new([name.to_owned()]).map_err(failed)?;
        own.distinguished_name.push(DnType::CommonName, "belay gateway");
        (own.is_ca, own.use_authority_key_identifier_extension) = (IsCa::ExplicitNoCa, true);
        (own.key_usages, own.extended_key_usages) =
            (vec![KeyUsagePurpose::DigitalSignature], vec![ExtendedKeyUsagePurpose::ServerAuth]);
        let key = KeyPair::generate().map_err(failed)?;
        let chain = vec![own.signed_by(&key, &self.issuer).map_err(failed)?.der().clone()];
        let server = ServerConfig::builder_with_provider(cryptography())
            .with_safe_default_protocol_versions()
            .map_err(failed)?;
        let mut server = server
            .with_no_client_auth()
            .with_single_cert(chain, PrivateKeyDer::Pkcs8(key.serialize_der().into()))
            .map_err(failed)?;
        server.alpn_protocols = vec![HTTP_1.to_vec()];
        Ok(server.into())
    }
}

fn constraints(secrets: &Secrets) -> NameConstraints {
    let address = |address, bits| GeneralSubtree::IpAddress(CidrSubnet::from_addr_prefix(address, bits));
    // A kind of name that is not listed at all would be permitted without limit, so each kind has one that leads nowhere.
    let mut permitted = vec![
        GeneralSubtree::DnsName("invalid".to_owned()),
        address(Ipv4Addr::UNSPECIFIED.into(), 32),
        address(Ipv6Addr::UNSPECIFIED.into(), 128),
    ];
    for target in secrets.all.iter().flat_map(|secret| &secret.hosts) {
        match &target.hosts {
            Hosts::Name(name) | Hosts::Below(name) => permitted.push(GeneralSubtree::DnsName(name.clone())),
            Hosts::Range(range) => {
                permitted.push(address(range.addr(), range.prefix_len()));
                permitted.extend(
                    range.addr().is_loopback().then(|| GeneralSubtree::DnsName(HOST_ALIAS.to_owned())),
                );
            }
            Hosts::Public => {}
        }
    }
    NameConstraints { permitted_subtrees: permitted, excluded_subtrees: Vec::new() }
}

#[test]
fn rustls_accepts_the_authority_only_for_the_hosts_of_secrets() {
    let super::Wanted { variable, hosts } = "KEY@a.test,host.internal".parse().unwrap();
    let all = vec![super::Secret {
        variable,
        hosts,
        placeholder: String::new(),
        from: None,
        agent: None,
        field: None,
        fingerprint: None,
    }];
    let (secrets, bundle) = (
        Secrets { all, authority_key: new_key().unwrap(), ..Secrets::default() },
        tempfile::NamedTempFile::new().unwrap(),
    );
    std::fs::write(&bundle, Authority::new(&secrets, &[]).unwrap().bundle()).unwrap();
    let later = Authority::new(&secrets, &[bundle.path().to_owned()]).unwrap();
    let is_accepted = |name: &'static str| {
        let mut client =
            rustls::ClientConnection::new(Arc::clone(&later.client), name.try_into().unwrap()).unwrap();
        let (mut server, mut hello, mut answer) =
            (rustls::ServerConnection::new(later.server(name).unwrap()).unwrap(), Vec::new(), Vec::new());
        client.write_tls(&mut hello).unwrap();
        server.read_tls(&mut &hello[..]).unwrap();
        server.process_new_packets().unwrap();
        server.write_tls(&mut answer).unwrap();
        client.read_tls(&mut &answer[..]).unwrap();
        client.process_new_packets().is_ok() && !client.is_handshaking()
    };
    assert_eq!(
        ["a.test", "host.internal", "127.0.0.1", "b.test", "10.0.0.1"].map(is_accepted),
        [true, true, true, false, false]
    );
}
