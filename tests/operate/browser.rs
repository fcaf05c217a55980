//! Headless Chromium, through WebDriver.

use std::process::Command;

use reqwest::{Client, Method, RequestBuilder};
use serde_json::{Value, json};

use crate::support::{Port, Process, Scratch, block_on, eventually, eventually_some};

pub struct Browser {
    session: String,
    _driver: Process,
    _profile: Scratch,
}

pub fn request(method: Method, url: &str) -> RequestBuilder {
    #[expect(deprecated, reason = "the other provider needs cmake to build")]
    let _ = rustls::crypto::ring::default_provider().install_default();
    Client::builder().no_proxy().tls_certs_only([]).build().unwrap().request(method, url)
}

/// The status and the body.
pub fn send(request: RequestBuilder) -> reqwest::Result<(u16, String)> {
    block_on(async {
        let response = request.send().await?;
        Ok((response.status().as_u16(), response.text().await?))
    })
}

fn post(url: &str, body: Value) -> Result<Value, String> {
    let (status, text) = send(request(Method::POST, url).body(body.to_string())).unwrap();
    if status == 200 {
        Ok(serde_json::from_str::<Value>(&text).unwrap()["value"].take())
    } else {
        Err(text)
    }
}

impl Browser {
    pub fn start() -> Browser {
        let installed = Command::new("chromedriver").arg("--version").output();
        installed.expect("the dashboard's test needs Chromium, and `chromedriver` on PATH");
        let (port, profile) = (Port::reserve().unwrap(), Scratch::create().unwrap());
        let mut driver = Command::new("chromedriver");
        driver.arg(format!("--port={}", port.number)).env("TMPDIR", &profile.path);
        let (driver, url) =
            (Process::spawn(&mut driver), format!("http://127.0.0.1:{}", port.number));
        eventually("the driver listens", || {
            send(request(Method::GET, &format!("{url}/status"))).is_ok()
        });
        let flags = [
            "--headless",
            // Root has no sandbox.
            "--no-sandbox",
            "--disable-dev-shm-usage",
            "--no-proxy-server",
            "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
            "--window-size=1400,1200",
        ];
        let wanted = json!({"goog:chromeOptions": {"args": flags}});
        let session =
            post(&format!("{url}/session"), json!({"capabilities": {"alwaysMatch": wanted}}));
        let session = format!("{url}/session/{}", session.unwrap()["sessionId"].as_str().unwrap());
        Browser { session, _driver: driver, _profile: profile }
    }

    pub fn open(&self, url: &str) {
        self.command("url", json!({"url": url})).unwrap();
    }

    /// The value of a JavaScript expression, awaited.
    pub fn eval(&self, expression: &str) -> Value {
        self.command("execute/sync", json!({"script": format!("return {expression}"), "args": []}))
            .unwrap()
    }

    #[track_caller]
    pub fn await_text(&self, selector: &str, text: &str) {
        let shown = format!(
            "[...document.querySelectorAll({selector:?})].filter(it => it.checkVisibility()).map(it => it.innerText).join()"
        );
        eventually(&format!("{selector} shows {text:?}"), || {
            self.eval(&shown).as_str().unwrap().contains(text)
        });
    }

    #[track_caller]
    pub fn click(&self, selector: &str) {
        self.act(selector, "click", json!({}));
    }

    /// Two clicks in one place, slow enough for a refresh to come between them.
    pub fn double_click(&self, selector: &str) {
        let centre = format!(
            "(it => (it.scrollIntoView({{block: 'center'}}), it.getBoundingClientRect()))(document.querySelector({selector:?}))"
        );
        let place = self.eval(&centre);
        let [x, y] = [["x", "width"], ["y", "height"]].map(|[start, size]| {
            place[start].as_f64().unwrap() + place[size].as_f64().unwrap() / 2.0
        });
        // Counted here, since the driver would take two clicks 500 ms apart for single ones.
        for count in [1, 2] {
            for step in ["mousePressed", "mouseReleased"] {
                let event =
                    json!({"type": step, "x": x, "y": y, "button": "left", "clickCount": count});
                self.devtools("Input.dispatchMouseEvent", event);
            }
            self.eval("new Promise(go => setTimeout(go, 300))");
        }
    }

    /// Lays the page out for a screen of this width.
    pub fn set_width(&self, width: u32) {
        let params =
            json!({"width": width, "height": 844, "deviceScaleFactor": 1, "mobile": false});
        self.devtools("Emulation.setDeviceMetricsOverride", params);
    }

    #[track_caller]
    pub fn fill(&self, selector: &str, text: &str) {
        self.act(selector, "clear", json!({}));
        self.act(selector, "value", json!({"text": text}));
    }

    /// Tries again if the element is missing, or was replaced by a refresh.
    #[track_caller]
    fn act(&self, selector: &str, action: &str, body: Value) {
        eventually_some(&format!("{action} on {selector}"), || {
            let found = self
                .command("element", json!({"using": "css selector", "value": selector}))
                .ok()?;
            let id = found.as_object()?.values().next()?.as_str()?;
            self.command(&format!("element/{id}/{action}"), body.clone()).ok()
        });
    }

    fn devtools(&self, method: &str, params: Value) {
        self.command("goog/cdp/execute", json!({"cmd": method, "params": params})).unwrap();
    }

    fn command(&self, path: &str, body: Value) -> Result<Value, String> {
        post(&format!("{}/{path}", self.session), body)
    }
}

impl Drop for Browser {
    fn drop(&mut self) {
        let _ = send(request(Method::DELETE, &self.session));
    }
}
