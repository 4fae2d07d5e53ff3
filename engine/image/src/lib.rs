//! The images that machines boot from. This crate fetches and stores them, and boots nothing itself.
//!
//! An image's name gives its [`origin`]: Debian, a registry or a file. [`acquire`] turns that into a [`stored`] image,
//! which is a list of layers and a [`kernel`]. [`mod@format`] makes the empty disk that a guest unpacks the layers onto, and
//! [`ext4`] reads files straight from a saved disk. Nothing from an image is unpacked on the host.

pub mod account;
pub mod acquire;
mod blob;
#[cfg(machines)]
pub mod boot;
pub mod certificates;
pub mod debian;
pub mod ext4;
#[cfg(machines)]
pub mod format;
pub mod furnish;
pub mod guest;
pub mod http;
pub mod kernel;
pub mod layers;
pub mod mirror;
pub mod modules;
mod oci;
pub mod origin;
pub mod registry;
pub mod stored;
pub mod tar_header;
pub mod tools;
