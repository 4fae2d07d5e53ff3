//! The rules for what a sandbox may reach on the network. This crate knows nothing of sandboxes or of how their
//! connections arrive.
//!
//! A [`Policy`](policy::Policy) is a list of rules, each about a [`Target`](target::Target). It allows or refuses a
//! [`Destination`](target::Destination). The [`Inspector`](inspect::Inspector) reads the host names inside an allowed
//! connection, so that the connection cannot be used to reach another host. [`proxy`] picks the host's proxy, and
//! [`secrets`] adds keys to requests on their way out.

#[cfg(any(test, fuzzing))]
pub mod fuzz;
pub mod inspect;
pub mod policy;
pub mod proxy;
pub mod publish;
pub mod secrets;
pub mod target;

/// The cryptography for every TLS connection of belay's.
#[expect(deprecated, reason = "the other provider is a C library that takes minutes to build")]
pub fn cryptography() -> std::sync::Arc<rustls::crypto::CryptoProvider> {
    rustls::crypto::ring::default_provider().into()
}
