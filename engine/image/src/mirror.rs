//! Fetches Debian's kernel on a host that has no apt, and checks it as apt would.
//!
//! Debian's key signs `InRelease`, which has the hash of the package list, which has the hash of the package.

use std::io;
use std::io::{Read, Write};
use std::process::{Command, Stdio};

use belay_history::host::Host;
use sha2::{Digest, Sha256};

use crate::debian::{SUITE, key_file};
use crate::http::Download;
use crate::{http, layers, tools};

const PACKAGE_LIST: &str = "main/binary-amd64/Packages.xz";
/// The metapackage that depends on the newest kernel's package.
const KERNEL: &str = "linux-image-cloud-amd64";
const MAX_DOWNLOAD: u64 = 256 << 20;
const MAX_SOURCES: u64 = 64 << 10;

/// The mirror that a layer's apt sources name for this release of Debian.
pub(crate) fn named_in(layer: impl Read) -> io::Result<Option<String>> {
    for entry in tar::Archive::new(layer).entries()? {
        let (entry, mut sources) = (entry?, String::new());
        if !entry.path()?.to_string_lossy().trim_start_matches(['.', '/']).starts_with("etc/apt/sources.list")
        {
            continue;
        }
        // Ignore errors: a file that is not text names no mirror.
        let _ = entry.take(MAX_SOURCES).read_to_string(&mut sources);
        let words = || {
            sources.lines().filter(|line| !line.trim_start().starts_with('#')).flat_map(str::split_whitespace)
        };
        let mirror =
            words().find(|word| word.starts_with("http") && word.trim_end_matches('/').ends_with("/debian"));
        if let Some(mirror) = mirror.filter(|_| words().any(|word| word == SUITE)) {
            return Ok(Some(mirror.trim_end_matches('/').to_owned()));
        }
    }
    Ok(None)
}

/// Downloads the kernel's package, and verifies it against an index that one of `keys` has signed.
pub(crate) fn fetch_kernel(host: &Host, mirror: &str, keys: &[u8]) -> io::Result<Vec<u8>> {
    let lacks = |what: &str| io::Error::other(format!("the mirror's index lacks {what}"));
    let checked = |path: &str, hash: &str| {
        let bytes = get(host, &format!("{mirror}/{path}"))?;
        match hex::encode(Sha256::digest(&bytes)) == hash {
            true => Ok(bytes),
            false => Err(io::Error::other(format!("{path} is not the file that Debian signed for"))),
        }
    };
    let release = signed_text(host, &get(host, &format!("{mirror}/dists/{SUITE}/InRelease"))?, keys)?;
    let hashes = release.lines().filter(|line| line.ends_with(&format!(" {PACKAGE_LIST}")));
    let hash = hashes.filter_map(|line| line.split_whitespace().next()).find(|hash| hash.len() == 64);
    let packed = checked(&format!("dists/{SUITE}/{PACKAGE_LIST}"), hash.ok_or_else(|| lacks(PACKAGE_LIST))?)?;
    let list = io::read_to_string(layers::decompress(&packed[..])?)?;
    let field = |package: &str, name: &str| {
        let stanza =
            list.split("\n\n").find(|stanza| stanza.lines().next() == Some(&format!("Package: {package}")));
        let value = stanza
            .and_then(|stanza| stanza.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(": ")));
        value.ok_or_else(|| lacks(package))
    };
    let needed = field(KERNEL, "Depends")?.split([' ', ',']).find(|name| name.starts_with("linux-image-"));
    let package = needed.ok_or_else(|| lacks(KERNEL))?;
    checked(field(package, "Filename")?, field(package, "SHA256")?)
}

fn get(host: &Host, url: &str) -> io::Result<Vec<u8>> {
    let request = |offset| {
        let response = http::with_retries(|| {
            let request = http::agent(host, url)?.get(url);
            http::range_from(offset)
                .into_iter()
                .fold(request, |request, range| request.header("range", range))
                .call()
        });
        match response.map_err(ureq::Error::into_io)? {
            response if response.status().is_success() => Ok(response),
            response => Err(io::Error::other(format!("{url} answered {}", response.status()))),
        }
    };
    let mut bytes = Vec::new();
    Download::start(request)?.take(MAX_DOWNLOAD).read_to_end(&mut bytes).map(|_| bytes)
}

/// Verifies a signed message and returns its text. Debian signs with several keys, and one known key is enough.
fn signed_text(host: &Host, message: &[u8], keys: &[u8]) -> io::Result<String> {
    let (keys, home, mut signed) = (key_file(keys)?, tempfile::tempdir()?, tempfile::NamedTempFile::new()?);
    signed.write_all(message)?;
    let mut command = Command::new(tools::GPGV.find(host)?);
    command.arg("--homedir").arg(home.path()).arg("--keyring").arg(keys.path());
    command.args(["--status-fd", "1", "--output"]).arg(home.path().join("text")).arg(signed.path());
    let status = String::from_utf8_lossy(&command.stderr(Stdio::null()).output()?.stdout).into_owned();
    let has =
        |word: &str| status.lines().filter(|line| line.starts_with(&format!("[GNUPG:] {word} "))).count();
    if has("GOODSIG") == 0 || has("BADSIG") > 0 || has("PLAINTEXT") > 1 {
        return Err(io::Error::other("the mirror's index does not have Debian's signature"));
    }
    std::fs::read_to_string(home.path().join("text"))
}

#[cfg(test)]
mod tests {
    use std::io::BufRead;
    use std::net::TcpListener;
    use std::path::Path;

    use super::*;

    const PUBLISH: &str = r#"set -e; mkdir -p gpg pool dists/trixie/main/binary-amd64; export GNUPGHOME=$PWD/gpg
        gpg -q --batch --passphrase '' --quick-generate-key archive ed25519; gpg --export > keys
        echo kernel > pool/kernel.deb; cd dists/trixie
        printf 'Package: linux-image-cloud-amd64\nDepends: linux-base, linux-image-6-cloud-amd64 (= 6)\n
Package: linux-image-6-cloud-amd64\nFilename: pool/kernel.deb\nSHA256: %s\n' $(sha256sum < ../../pool/kernel.deb | cut -c-64) |
            xz > main/binary-amd64/Packages.xz
        { echo SHA256:; sha256sum main/binary-amd64/Packages.xz; } | gpg -q --clearsign > InRelease; gpgconf --kill all"#;

    /// Starts a mirror that answers the first request with 503, and cuts the body of its second answer short.
    fn serve(root: &Path) -> String {
        let (listener, root) = (TcpListener::bind("127.0.0.1:0").unwrap(), root.to_owned());
        let address = format!("http://{}", listener.local_addr().unwrap());
        std::thread::spawn(move || {
            for (number, mut client) in listener.incoming().flatten().enumerate() {
                let lines = io::BufReader::new(&client).lines().map_while(Result::ok);
                let head = Vec::from_iter(lines.take_while(|line| !line.is_empty()));
                let file = std::fs::read(root.join(&head[0].split(' ').nth(1).unwrap()[1..])).unwrap();
                let start = head
                    .iter()
                    .find_map(|line| line.strip_prefix("range: bytes=")?.strip_suffix('-')?.parse().ok());
                assert_eq!(start, (number == 2).then_some(100));
                let (status, body) =
                    (["503", "200", "206"].get(number).unwrap_or(&"200"), &file[start.unwrap_or(0)..]);
                write!(
                    client,
                    "HTTP/1.1 {status} x\r\nconnection: close\r\ncontent-length: {}\r\n\r\n",
                    body.len()
                )
                .unwrap();
                let _ = client.write_all(if number == 1 { &body[..100] } else { body });
            }
        });
        address
    }

    #[test]
    fn a_kernel_is_taken_only_with_an_unbroken_chain_from_a_known_key() {
        let directory = tempfile::tempdir().unwrap();
        let run = |script: &str| {
            assert!(
                Command::new("sh")
                    .args(["-c", script])
                    .current_dir(&directory)
                    .output()
                    .unwrap()
                    .status
                    .success()
            );
        };
        run(PUBLISH);
        let (mirror, keys) = (serve(directory.path()), std::fs::read(directory.path().join("keys")).unwrap());
        let mut host = Host::new(directory.path().to_owned(), "belay".into());
        host.search_path = "/usr/bin".into();
        let problem = |keys: &[u8]| fetch_kernel(&host, &mirror, keys).unwrap_err().to_string();
        assert_eq!(fetch_kernel(&host, &mirror, &keys).unwrap(), b"kernel\n");
        assert!(problem(crate::debian::KEYS).contains("does not have Debian's signature"));
        run("echo other > pool/kernel.deb");
        assert!(problem(&keys).contains("pool/kernel.deb is not the file"));
        run("sed -i s/SHA256:/SHA512:/ dists/trixie/InRelease");
        assert!(problem(&keys).contains("does not have Debian's signature"));
    }
}
