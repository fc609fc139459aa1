//! Sandboxes that have Flux in place of the engine.

use std::sync::LazyLock;

use farside_sandbox::{Flux, FluxController, Layout, peer};

use crate::harness::{self, Case, logged};

static ON_FLUX: LazyLock<Layout> = LazyLock::new(|| {
    let layout = harness::start("flux");
    let start = || {
        let runtime = tokio::runtime::Runtime::new().unwrap();
        std::mem::forget(runtime.block_on(install(&layout)));
    };
    std::thread::scope(|scope| scope.spawn(start).join().unwrap());
    layout
});

impl Case {
    pub async fn on_flux(name: &'static str) -> Self {
        peer("crds").unwrap();
        Self::on(&ON_FLUX, name, None).await
    }
}

/// On the hub, once the engine has left its kinds to Flux.
pub async fn install(layout: &Layout) -> Flux {
    Flux::install(&layout.connect("hub").await.unwrap()).await.unwrap();
    logged(&layout.logs("hub").join("farside.log"), "the engine is off").await;
    start(layout)
}

pub fn start(layout: &Layout) -> Flux {
    // kustomize-controller runs git for a remote base.
    let path = std::env::var_os("PATH").unwrap();
    Flux::start(layout, "hub", &FluxController::ALL, |_, command| {
        command.env("PATH", &path);
    })
    .unwrap()
}
