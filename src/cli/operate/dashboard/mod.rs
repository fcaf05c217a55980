//! `warrener dashboard`: one web page, served from the binary.

mod api;
mod guard;
mod pulse;

use std::{net::SocketAddr, sync::Arc};

use anyhow::{Context, Result};
use axum::{Router, http::header::CONTENT_TYPE, middleware::from_fn_with_state, routing::get};
use serde_json::json;
use tokio::net::TcpListener;

use guard::Guard;

use super::{Coordinator, Global, Output};
use crate::cli::signals::Signals;

/// Serve a web page with live charts, lanes, flows, schedules and the dead set
#[derive(clap::Args)]
#[command(after_help = "\
It speaks plain HTTP. Across a network that you do not trust, put a TLS proxy in front of it.

Examples:
  warrener dashboard
  WARRENER_DASHBOARD_TOKEN=$(openssl rand -hex 16) warrener dashboard --listen 0.0.0.0:7878")]
pub(crate) struct Args {
    /// Where to listen. Any address but loopback needs --token
    #[arg(
        long,
        env = "WARRENER_DASHBOARD_LISTEN",
        default_value = "127.0.0.1:7878",
        value_name = "ADDR"
    )]
    listen: SocketAddr,

    /// A secret of 16 characters or more, which the page asks for. Prefer the variable: other
    /// users of this machine can see a flag
    #[arg(long, env = "WARRENER_DASHBOARD_TOKEN", hide_env_values = true)]
    token: Option<String>,
}

impl Args {
    pub(super) async fn run(self, global: &Global) -> Result<()> {
        let guard = Guard::new(self.listen.ip(), self.token.as_deref())?;
        let mut signals = Signals::catch()?;
        let listener = TcpListener::bind(self.listen).await.with_context(|| {
            format!("cannot listen on {}; choose another address with --listen", self.listen)
        })?;
        let coordinator = Coordinator::reach(global, "dashboard").await?;
        let board = Arc::new(api::Board::new(coordinator, global.namespace.clone()));
        let asset =
            |kind, text: &'static str| get(move || async move { ([(CONTENT_TYPE, kind)], text) });
        let routes = Router::new()
            .route("/", asset("text/html; charset=utf-8", include_str!("page.html")))
            .route("/page.css", asset("text/css; charset=utf-8", include_str!("page.css")))
            .route("/page.js", asset("text/javascript; charset=utf-8", include_str!("page.js")))
            .route("/chart.js", asset("text/javascript; charset=utf-8", include_str!("chart.js")))
            .route("/icon.svg", asset("image/svg+xml", include_str!("icon.svg")))
            .nest("/api", api::routes(board.clone()))
            .layer(from_fn_with_state(guard, guard::check));

        let url = format!("http://{}/", listener.local_addr()?);
        Output::new(global).say(&json!({ "url": url }), format!("The dashboard is at {url}"))?;
        tokio::select! {
            served = axum::serve(listener, routes) => served?,
            () = board.take_pulse() => {}
            () = signals.next() => {}
        }
        Ok(())
    }
}
