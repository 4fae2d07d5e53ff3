//! The certificate authorities that the host trusts. Only certificates are read, never a key stored with them.

use std::collections::BTreeSet;
use std::path::PathBuf;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use belay_history::host::Host;
use belay_store::{Hash, encode};
use ureq::tls::{Certificate, PemItem, RootCerts, TlsConfig, parse_pem};

/// The files in which Linux distributions keep their trusted certificates.
pub(crate) const BUNDLES: [&str; 4] = [
    "etc/ssl/certs/ca-certificates.crt",
    "etc/pki/tls/certs/ca-bundle.crt",
    "etc/ssl/ca-bundle.pem",
    "etc/ssl/cert.pem",
];

/// A set of trusted certificates, each in DER encoding.
pub struct Authorities(BTreeSet<Vec<u8>>);

impl Authorities {
    /// Reads the certificates that `host` lists. An unreadable path is skipped, as the host's programs would skip it.
    pub fn of(host: &Host) -> Self {
        let files = host.certificates.iter().flat_map(|path| match std::fs::read_dir(path) {
            Ok(entries) => entries.flatten().map(|entry| entry.path()).collect(),
            Err(_) => vec![path.clone()],
        });
        Self::read(files)
    }

    fn read(files: impl Iterator<Item = PathBuf>) -> Self {
        let texts = files.filter(|path| path.is_file()).filter_map(|path| std::fs::read(path).ok());
        Self(texts.flat_map(|text| certificates_in(&text)).collect())
    }

    pub fn identity(&self) -> Hash {
        Hash::of(&encode(&self.0))
    }

    /// Returns the certificates that `bundle` lacks, as PEM text.
    pub(crate) fn missing_from(&self, bundle: &[u8]) -> String {
        let pem = |der: &Vec<u8>| {
            let lines: Vec<String> = der.chunks(48).map(|line| BASE64_STANDARD.encode(line)).collect();
            format!("-----BEGIN CERTIFICATE-----\n{}\n-----END CERTIFICATE-----\n", lines.join("\n"))
        };
        self.0.difference(&certificates_in(bundle)).map(pem).collect()
    }
}

/// The TLS settings for belay's own requests. If the host has no trusted certificates, the built-in roots are used.
pub(crate) fn tls_config(host: &Host) -> TlsConfig {
    let mut all = Authorities::read(BUNDLES.iter().map(|path| PathBuf::from("/").join(path))).0;
    all.extend(Authorities::of(host).0);
    let roots: Vec<Certificate> = all.iter().map(|der| Certificate::from_der(der).to_owned()).collect();
    TlsConfig::builder()
        .unversioned_rustls_crypto_provider(belay_net::cryptography())
        .root_certs(if roots.is_empty() { RootCerts::WebPki } else { RootCerts::new_with_certs(&roots) })
        .build()
}

fn certificates_in(text: &[u8]) -> BTreeSet<Vec<u8>> {
    let text = belay_base::text::Text::of(text).string;
    let der = |item| {
        if let PemItem::Certificate(certificate) = item { Some(certificate.der().to_vec()) } else { None }
    };
    parse_pem(text.as_bytes()).map_while(Result::ok).filter_map(der).collect()
}
