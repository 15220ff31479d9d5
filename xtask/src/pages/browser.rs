//! Headless Chromium, driven through its DevTools protocol over a pair of pipes.

use std::{
    fs::{self, File},
    io::{BufRead, BufReader, Write},
    path::Path,
    process::{Child, Command, Stdio},
    sync::mpsc::{self, Receiver},
    thread,
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use base64::{Engine, prelude::BASE64_STANDARD};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use crate::shell;

const REPLY_TIMEOUT: Duration = Duration::from_secs(90);
const FLAGS: &str = "--headless --remote-debugging-pipe --disable-gpu --disable-quic --no-first-run \
    --disable-background-networking --disable-component-update --disable-sync";

pub type Point = (f64, f64);

pub struct Browser {
    process: Child,
    messages: Receiver<Value>,
    session: Option<Value>,
    calls: u64,
    /// Errors, dialogs and requests for anything but the page itself.
    problems: Vec<String>,
    has_loaded: bool,
}

impl Browser {
    pub fn start(program: &Path, folder: &Path) -> Result<Self> {
        // Chromium takes commands on descriptor 3 and answers on 4.
        let mut command = Command::new("sh");
        command.args(["-c", r#"exec "$0" "$@" 3<&0 4>&1 </dev/null >&2"#]).arg(program);
        command.args(FLAGS.split_whitespace());
        command.arg(format!("--user-data-dir={}", folder.join("profile").display()));
        if shell::read(Command::new("id").arg("-u"))?.trim() == "0" {
            // It does not start as root otherwise.
            command.arg("--no-sandbox");
        }
        let log = folder.join("chromium.log");
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(File::create(&log)?);
        let mut process = command.spawn()?;
        let answers = BufReader::new(process.stdout.take().context("no pipe from Chromium")?);
        let (sender, messages) = mpsc::channel();
        thread::spawn(move || {
            let parsed =
                answers.split(0).map_while(|bytes| serde_json::from_slice(&bytes.ok()?).ok());
            parsed.into_iter().try_for_each(|message| sender.send(message))
        });
        let mut browser = Self {
            process,
            messages,
            session: None,
            calls: 0,
            problems: Vec::new(),
            has_loaded: false,
        };
        browser.open_tab().with_context(|| format!("cannot start {program:?}; see {log:?}"))?;
        Ok(browser)
    }

    fn open_tab(&mut self) -> Result<()> {
        let tab = self.call("Target.createTarget", json!({"url": "about:blank"}))?;
        let attach = json!({"targetId": tab["targetId"], "flatten": true});
        self.session = Some(self.call("Target.attachToTarget", attach)?["sessionId"].take());
        for domain in ["Page", "Runtime", "Log", "Network"] {
            self.call(&format!("{domain}.enable"), json!({}))?;
        }
        let screen = json!({"width": 1400, "height": 900, "deviceScaleFactor": 1, "mobile": false});
        self.call("Emulation.setDeviceMetricsOverride", screen).map(drop)
    }

    fn send(&mut self, method: &str, params: Value) -> Result<u64> {
        self.calls += 1;
        let mut message = json!({"id": self.calls, "method": method, "params": params});
        if let Some(session) = &self.session {
            message["sessionId"] = session.clone();
        }
        let pipe = self.process.stdin.as_mut().context("no pipe to Chromium")?;
        pipe.write_all(format!("{message}\0").as_bytes())?;
        Ok(self.calls)
    }

    fn receive(&mut self) -> Result<Value> {
        let message =
            self.messages.recv_timeout(REPLY_TIMEOUT).context("Chromium does not answer")?;
        let params = &message["params"];
        match message["method"].as_str().unwrap_or_default() {
            "Page.loadEventFired" => self.has_loaded = true,
            "Network.requestWillBeSent" if params["type"] == "Document" => {}
            "Page.javascriptDialogOpening" => {
                self.problems.push(params.to_string());
                self.send("Page.handleJavaScriptDialog", json!({"accept": false}))?;
            }
            "Network.requestWillBeSent" | "Runtime.exceptionThrown" => {
                self.problems.push(params.to_string())
            }
            "Log.entryAdded" if params["entry"]["level"] == "error" => {
                self.problems.push(params.to_string())
            }
            _ => {}
        }
        Ok(message)
    }

    fn call(&mut self, method: &str, params: Value) -> Result<Value> {
        let id = self.send(method, params)?;
        loop {
            let mut message = self.receive()?;
            if message["id"] == id {
                ensure!(message["error"].is_null(), "{method}: {}", message["error"]);
                return Ok(message["result"].take());
            }
        }
    }

    /// That no page since the last call threw, opened a dialog or asked for another file.
    pub fn check_no_problems(&mut self) -> Result<()> {
        let problems = std::mem::take(&mut self.problems);
        ensure!(problems.is_empty(), "the page caused {}", problems.join("\n"));
        Ok(())
    }

    pub fn open(&mut self, file: &Path) -> Result<()> {
        self.hover((0.0, 0.0))?;
        self.set_dark(false)?;
        self.has_loaded = false;
        let path =
            file.to_string_lossy().replace('%', "%25").replace('#', "%23").replace('?', "%3F");
        self.call("Page.navigate", json!({"url": format!("file://{path}")}))?;
        while !self.has_loaded {
            self.receive()?;
        }
        Ok(())
    }

    pub fn eval<T: DeserializeOwned>(&mut self, script: &str) -> Result<T> {
        let request = json!({"expression": script, "returnByValue": true, "awaitPromise": true});
        let mut answer = self.call("Runtime.evaluate", request)?;
        ensure!(answer["exceptionDetails"].is_null(), "{script}: {}", answer["result"]);
        Ok(serde_json::from_value(answer["result"]["value"].take())?)
    }

    /// The text of each element that matches and is not hidden.
    pub fn texts(&mut self, selector: &str) -> Result<Vec<String>> {
        self.eval(&format!(
            "[...document.querySelectorAll({})].filter(e => !e.closest('[hidden]')).map(e => e.textContent)",
            json!(selector)
        ))
    }

    /// The left, top, width and height of an element.
    pub fn bounds(&mut self, selector: &str) -> Result<[f64; 4]> {
        self.eval(&format!(
            "(r => [r.x, r.y, r.width, r.height])(document.querySelector({}).getBoundingClientRect())",
            json!(selector)
        ))
    }

    pub fn hover(&mut self, (x, y): Point) -> Result<()> {
        self.call("Input.dispatchMouseEvent", json!({"type": "mouseMoved", "x": x, "y": y}))
            .map(drop)
    }

    pub fn click(&mut self, (x, y): Point) -> Result<()> {
        self.hover((x, y))?;
        for kind in ["mousePressed", "mouseReleased"] {
            let event = json!({"type": kind, "x": x, "y": y, "button": "left", "clickCount": 1});
            self.call("Input.dispatchMouseEvent", event)?;
        }
        self.settle()
    }

    pub fn click_on(&mut self, selector: &str) -> Result<()> {
        let [x, y, width, height] = self.bounds(selector)?;
        self.click((x + width / 3.0, y + height / 2.0))
    }

    pub fn press(&mut self, key: &str) -> Result<()> {
        self.call("Input.dispatchKeyEvent", json!({"type": "keyDown", "key": key}))?;
        self.settle()
    }

    pub fn write(&mut self, text: &str) -> Result<()> {
        self.call("Input.insertText", json!({"text": text}))?;
        self.settle()
    }

    /// Scrolling is reported with the next frame.
    fn settle(&mut self) -> Result<()> {
        self.eval("new Promise(done => requestAnimationFrame(() => setTimeout(done)))")
    }

    pub fn set_dark(&mut self, dark: bool) -> Result<()> {
        let scheme =
            json!({"name": "prefers-color-scheme", "value": if dark { "dark" } else { "light" }});
        self.call("Emulation.setEmulatedMedia", json!({"features": [scheme]}))?;
        self.settle()
    }

    /// Saves the window as `FILE-view.png`.
    pub fn screenshot(&mut self, file: &Path, view: &str) -> Result<()> {
        let shot = self.call("Page.captureScreenshot", json!({}))?;
        let png = BASE64_STANDARD.decode(shot["data"].as_str().unwrap_or_default())?;
        Ok(fs::write(format!("{}-{view}.png", file.display()), png)?)
    }
}

impl Drop for Browser {
    fn drop(&mut self) {
        self.session = None;
        if self.call("Browser.close", json!({})).is_err() {
            let _ = self.process.kill();
        }
        let _ = self.process.wait();
    }
}
