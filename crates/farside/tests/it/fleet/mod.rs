//! AppSets, Rollouts and inventories.

mod sets;
mod site_values;

use farside_api::rollout::{Assignment, RolloutStatus, Track};
use farside_api::{ObjectRef, kinds};
use serde_json::{Value, json};

use crate::harness::{Case, until};
use crate::manifests::*;

pub fn site(name: &str) -> ObjectRef {
    ObjectRef::new(kinds::SITE, "default", name)
}

impl Case {
    /// An AppSet of a chart that has one pod, which starts once its `gate` exists, and a ConfigMap
    /// of its `word`.
    pub fn app_set(&self, spec: Value) -> Value {
        let gate = json!({"name": "{{ .Values.gate | default `word` }}"});
        let container =
            json!({"image": "{{ .Values.image }}", "envFrom": [{"configMapRef": gate}]});
        let files = [
            ("values.yaml", format!("image: {}", farside_sandbox::BUSYBOX_IMAGE)),
            ("templates/word.yaml", config_map("word", "{{ .Values.word }}")),
            ("templates/web.yaml", deployment("web", container)),
        ];
        let repository = format!("charts/{}", self.name);
        self.origin.publish_chart(&repository, &chart("1.0.0", &files)).unwrap();
        let chart =
            json!({"repository": self.origin.url(&repository), "name": "app", "version": "1.0.0"});
        let template = json!({"source": {"chart": chart}, "targetNamespace": self.name});
        object(
            &kinds::APP_SET,
            self.name,
            json!({"spec": merged(json!({"template": template, "rollout": {"soak": "0s"}}), spec)}),
        )
    }

    pub async fn set_values(&self, values: Value) {
        self.change(&self.object_ref(kinds::APP_SET), json!({"template": {"values": values}}))
            .await;
    }

    /// Runs `farside rollout <verb> appset/<this test>`.
    pub fn rollout(&self, verb: &str, flags: &str) -> std::process::Output {
        self.run("hub", &format!("farside rollout {verb} appset/{} {flags}", self.name))
    }

    pub fn watch(&self) -> std::process::Output {
        self.rollout("status", "--watch --timeout 3m")
    }

    pub async fn label(&self, name: &str, labels: Value) {
        self.hub.merge_patch(&site(name), &json!({"metadata": {"labels": labels}})).await.unwrap();
    }

    pub async fn assigned(&self, track: Track<'_>, name: &str) -> Option<Assignment> {
        track.assignment(&self.hub.get(&site(name)).await.unwrap().unwrap())
    }

    pub async fn until_rollout(
        &self,
        name: &str,
        holds: impl Fn(&RolloutStatus) -> bool,
    ) -> RolloutStatus {
        let name = ObjectRef::new(kinds::ROLLOUT, "default", name);
        let found = until(&self.hub, &name, |found| {
            found.is_some_and(|found| holds(&found.status().unwrap()))
        });
        found.await.status().unwrap()
    }

    pub async fn word_at(&self, name: &str) -> Option<String> {
        let found = self
            .layout
            .connect(name)
            .await
            .unwrap()
            .get(&self.at_site(kinds::CONFIG_MAP, "word"))
            .await;
        found.unwrap().map(|found| found.text("/data/key").unwrap().into())
    }
}
