//! What a gateway or a sign-in proxy shows in the registry's place, whatever it is asked for.

use nearpull_testkit::{Blob, Fault, Reply, media};

#[derive(Clone, Copy, Debug)]
pub enum Page {
    Json,
    Html,
    /// With no `Content-Type`.
    Unlabelled,
    LabelledAsManifest,
    Empty,
    /// A static file, whose server honours `Range`.
    File,
    /// A redirect to the page.
    Redirect,
}

impl Page {
    pub const ALL: [Self; 7] = [
        Self::Json,
        Self::Html,
        Self::Unlabelled,
        Self::LabelledAsManifest,
        Self::Empty,
        Self::File,
        Self::Redirect,
    ];

    pub fn body(self) -> Blob {
        Blob::of(match self {
            Self::Html => "<html>Please sign in</html>",
            Self::Empty => "",
            _ => r#"{"message":"please sign in"}"#,
        })
    }

    pub fn fault(self) -> Fault {
        Fault::edit(move |request, _| {
            let page = Reply::of(&self.body());
            match self {
                Self::Redirect if request.path() != "/sign-in" => Reply::redirect("/sign-in").status(302),
                Self::Json | Self::Redirect => page.header("content-type", "application/json"),
                Self::Html => page.header("content-type", "text/html"),
                Self::Unlabelled | Self::Empty => page,
                Self::LabelledAsManifest => page.header("content-type", media::OCI_MANIFEST),
                Self::File => Reply::ranged(&self.body(), request.headers.get("range"))
                    .header("content-type", "application/octet-stream"),
            }
        })
    }
}
