//! A real S3 server.

use std::path::PathBuf;
use std::process::Stdio;

use crate::world::target_directory;
use crate::{Background, Outcome, World, eventually};

/// The prefix in which `tests/install-servers` puts MinIO and Kubernetes.
pub fn servers() -> PathBuf {
    target_directory().with_file_name("tools")
}

/// MinIO with the bucket `history`, in the network of an isolated world. Its files are in the world's `minio`.
pub struct Minio {
    _server: Background,
}

impl Minio {
    pub const ENDPOINT: &str = "http://127.0.0.1:9000";
    pub const PASSWORD: &str = "only-for-this-test";

    /// Starts the server, and gives the world the variables that reach it.
    pub fn start(world: &mut World) -> Self {
        let variables = [
            ("AWS_ENDPOINT_URL", Self::ENDPOINT),
            ("AWS_ACCESS_KEY_ID", "belay"),
            ("AWS_SECRET_ACCESS_KEY", Self::PASSWORD),
        ];
        variables.into_iter().for_each(|(name, value)| world.set(name, value));
        let mut server = world.command(servers().join("bin/minio"));
        server.envs([
            ("MINIO_ROOT_USER", "belay"),
            ("MINIO_ROOT_PASSWORD", Self::PASSWORD),
            ("MINIO_UPDATE", "off"),
            ("MINIO_BROWSER", "off"),
        ]);
        server.args(["server", "--quiet", "--address", "127.0.0.1:9000"]).arg(world.path("minio"));
        let server = Background(server.stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap());
        eventually(
            || "MinIO".to_owned(),
            || (Self::request(world, &["-X", "PUT"], "history").code == 0).then_some(()),
        );
        Self { _server: server }
    }

    /// Makes a request to S3 with curl.
    pub fn request(world: &World, flags: &[&str], path: &str) -> Outcome {
        let mut curl = world.command("curl");
        curl.args([
            "-fsS",
            "--aws-sigv4",
            "aws:amz:us-east-1:s3",
            "-H",
            "x-amz-content-sha256: UNSIGNED-PAYLOAD",
            "--user",
        ]);
        Outcome::of(
            curl.arg(format!("belay:{}", Self::PASSWORD))
                .args(flags)
                .arg(format!("{}/{path}", Self::ENDPOINT)),
        )
    }
}
