//! A remote's key. It encrypts and authenticates each file, and hides the names of sandboxes.

use belay_base::error::{Error, ErrorKind};
use belay_base::names::random;
use ring::aead::{AES_256_GCM, Aad, LessSafeKey, NONCE_LEN, Nonce, UnboundKey};

const PREFIX: &str = "belay-key-";
const SALT: usize = 32;

#[derive(Clone, PartialEq)]
pub struct Key([u8; 32]);

impl Key {
    pub(super) fn random() -> Self {
        Self(random())
    }

    /// The key as the user is shown it.
    pub fn reveal(&self) -> String {
        format!("{PREFIX}{}", hex::encode(self.0))
    }

    /// What stands for `name` in the remote's paths.
    pub(super) fn hide(&self, name: &str) -> [u8; 16] {
        let hash = blake3::keyed_hash(&blake3::derive_key("belay remote 1 names", &self.0), name.as_bytes());
        std::array::from_fn(|index| hash.as_bytes()[index])
    }

    /// Each file has a key of its own, which comes from a random salt. So the nonce can be constant.
    fn cipher(&self, salt: &[u8; SALT]) -> (LessSafeKey, Nonce) {
        let own = blake3::keyed_hash(&blake3::derive_key("belay remote 1 files", &self.0), salt);
        let key = UnboundKey::new(&AES_256_GCM, own.as_bytes()).expect("the hash is as long as a key");
        (LessSafeKey::new(key), Nonce::assume_unique_for_key([0; NONCE_LEN]))
    }

    /// The result opens only under the same `path`, so that one file cannot be put in the place of another.
    pub(super) fn seal(&self, path: &str, mut bytes: Vec<u8>) -> Vec<u8> {
        let salt = random();
        let (cipher, nonce) = self.cipher(&salt);
        cipher.seal_in_place_append_tag(nonce, Aad::from(path), &mut bytes).expect("no file has 64 GiB");
        bytes.extend(salt);
        bytes
    }

    pub(super) fn open(&self, path: &str, mut sealed: Vec<u8>) -> Option<Vec<u8>> {
        let (body, salt) = sealed.split_last_chunk_mut()?;
        let (cipher, nonce) = self.cipher(salt);
        let length = cipher.open_in_place(nonce, Aad::from(path), body).ok()?.len();
        sealed.truncate(length);
        Some(sealed)
    }
}

impl std::str::FromStr for Key {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let digits = text.trim_matches(|c: char| c.is_whitespace() || c == '\u{feff}').strip_prefix(PREFIX);
        digits.and_then(|digits| hex::FromHex::from_hex(digits).ok()).map(Self).ok_or_else(|| {
            Error::new(ErrorKind::RemoteKey, "that is not a remote's key").with_hint(
                "set BELAY_REMOTE_KEY to what `belay remote key` prints where the remote was first added",
            )
        })
    }
}

#[test]
fn a_file_opens_only_whole_under_its_own_path_and_key() {
    let key: Key = format!(" {}\r\n", Key::random().reveal()).parse().unwrap();
    let sealed = key.seal("a", b"text".to_vec());
    assert_ne!(sealed, key.seal("a", b"text".to_vec()));
    assert_eq!(key.open("a", sealed.clone()).unwrap(), b"text");
    assert_eq!([key.open("b", sealed.clone()), Key::random().open("a", sealed.clone())], [None, None]);
    for index in 0..sealed.len() {
        let mut changed = sealed.clone();
        changed[index] ^= 1;
        assert_eq!([key.open("a", changed), key.open("a", sealed[..index].to_vec())], [None, None]);
    }
}
