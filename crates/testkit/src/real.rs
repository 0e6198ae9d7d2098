//! Other people's programs, run as root inside a [`Sandbox`]. A missing program is a failure.

mod containerd;
mod cri;
mod cri_node;
mod distribution;
mod minio;
mod sandbox;
mod skopeo;
mod storage_node;

pub use containerd::Containerd;
pub use cri::CriCall;
pub use cri_node::{CriNode, Release};
pub use distribution::Distribution;
pub use minio::Minio;
pub use sandbox::{Disk, Sandbox, lab_path, run};
pub use skopeo::Skopeo;
pub use storage_node::{Pull, Puller, StorageNode};
