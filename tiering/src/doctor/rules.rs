//! Lifecycle and versioning rules that would eat or hoard what lies under the prefix.

use serde::Deserialize;
use serde::de::{DeserializeOwned, IgnoredAny};

use super::Finding;
use crate::store::{ARCHIVE_CLASSES, S3Bucket};

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
struct Lifecycle {
    rule: Vec<Rule>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
struct Rule {
    #[serde(rename = "ID")]
    id: String,
    status: String,
    /// From before there were filters.
    prefix: String,
    filter: Filter,
    expiration: Expiration,
    transition: Vec<Transition>,
    noncurrent_version_expiration: Option<NoncurrentExpiration>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
struct Filter {
    prefix: String,
    tag: Vec<IgnoredAny>,
    object_size_greater_than: u64,
    object_size_less_than: u64,
    and: Option<Box<Filter>>,
}

/// One with neither field only clears delete markers.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
struct Expiration {
    days: Option<u64>,
    date: Option<String>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
struct Transition {
    storage_class: String,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
struct NoncurrentExpiration {
    /// How many versions of each key are kept for good.
    newer_noncurrent_versions: u64,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
struct Versioning {
    status: String,
}

/// How many of Esker's objects a rule applies to.
#[derive(PartialEq)]
enum Reach {
    None,
    Some,
    All,
}

impl Rule {
    fn reach(&self, folder: &str) -> Reach {
        let filter = self.filter.and.as_deref().unwrap_or(&self.filter);
        let prefix = if filter.prefix.is_empty() { &self.prefix } else { &filter.prefix };
        let is_for_any_size =
            filter.object_size_greater_than == 0 && filter.object_size_less_than == 0;
        // Esker tags nothing.
        if self.status != "Enabled" || !filter.tag.is_empty() {
            Reach::None
        } else if folder.starts_with(prefix) && is_for_any_size {
            Reach::All
        } else if folder.starts_with(prefix) || prefix.starts_with(folder) {
            Reach::Some
        } else {
            Reach::None
        }
    }

    fn harm(&self) -> Option<String> {
        let mut classes = self.transition.iter().map(|transition| &*transition.storage_class);
        match &self.expiration {
            Expiration { days: Some(days), .. } => Some(format!("deletes objects at day {days}")),
            Expiration { date: Some(date), .. } => Some(format!("deletes objects from {date} on")),
            _ => classes
                .find(|class| ARCHIVE_CLASSES.contains(class))
                .map(|class| format!("moves objects to {class}, where they cannot be read")),
        }
    }

    /// Esker writes a key once, so keeping even one old version of each keeps everything.
    fn expires_every_old_version(&self) -> bool {
        let expiration = self.noncurrent_version_expiration.as_ref();
        expiration.is_some_and(|expiration| expiration.newer_noncurrent_versions == 0)
    }
}

pub async fn examine(bucket: &S3Bucket) -> Vec<Finding> {
    let folder: String = bucket.prefix.parts().map(|part| format!("{}/", part.as_ref())).collect();
    let lifecycle = read::<Lifecycle>(bucket, "lifecycle", "s3:GetLifecycleConfiguration").await;
    let versioning = read(bucket, "versioning", "s3:GetBucketVersioning").await;
    let rules = lifecycle.as_ref().map_or(&[][..], |lifecycle| &lifecycle.rule);
    let versioning = versioning.map_or_else(|it| it, |it| judge_versioning(&it, rules, &folder));
    let mut findings =
        lifecycle.map_or_else(|it| vec![it], |it| judge_lifecycle(&it.rule, &folder));
    findings.push(versioning);
    findings
}

async fn read<T: Default + DeserializeOwned>(
    bucket: &S3Bucket,
    name: &'static str,
    action: &str,
) -> Result<T, Finding> {
    let parsed = bucket.configuration(name).await.and_then(|xml| {
        Ok(xml.map(|xml| quick_xml::de::from_str(&xml)).transpose()?.unwrap_or_default())
    });
    parsed.map_err(|cause| {
        Finding::warning(
            name,
            format!("the bucket's {name} rules could not be read ({cause})"),
            format!("allow the key {action}, or look at the rules yourself"),
        )
    })
}

fn judge_lifecycle(rules: &[Rule], folder: &str) -> Vec<Finding> {
    let warn = |rule: &Rule| {
        Some(Finding::warning(
            "lifecycle",
            format!("the rule {:?} {}", rule.id, rule.harm()?),
            "keep that rule off this prefix, and let each topic's retention.ms delete".into(),
        ))
    };
    let applied = rules.iter().filter(|rule| rule.reach(folder) != Reach::None);
    let mut findings: Vec<_> = applied.filter_map(warn).collect();
    if findings.is_empty() {
        findings.push(Finding::ok("lifecycle", "no rule deletes or archives these objects"));
    }
    findings
}

fn judge_versioning(versioning: &Versioning, rules: &[Rule], folder: &str) -> Finding {
    let tidies = |rule: &Rule| rule.reach(folder) == Reach::All && rule.expires_every_old_version();
    if versioning.status != "Enabled" {
        Finding::ok("versioning", "it is off")
    } else if rules.iter().any(tidies) {
        Finding::ok("versioning", "it is on, and old versions expire")
    } else {
        Finding::warning(
            "versioning",
            "it is on, and no rule was found that expires all old versions, so deleting frees nothing"
                .into(),
            format!(
                "suspend it, or add a lifecycle rule for the prefix {folder:?} with \
                 NoncurrentVersionExpiration and ExpiredObjectDeleteMarker"
            ),
        )
    }
}

#[test]
fn rules_are_judged_by_what_they_reach() {
    let expire = "<Expiration><Days>30</Days></Expiration>";
    let tidy = "<NoncurrentVersionExpiration><NoncurrentDays>1</NoncurrentDays>";
    let tidy_all = &format!("{tidy}</NoncurrentVersionExpiration>");
    let keep_one = "<NewerNoncurrentVersions>1</NewerNoncurrentVersions>";
    let tidy_most = &format!("{tidy}{keep_one}</NoncurrentVersionExpiration>");
    let to = |class| format!("<Transition><StorageClass>{class}</StorageClass></Transition>");
    let under = |prefix| format!("<Filter><Prefix>{prefix}</Prefix></Filter>");
    let and = |more| format!("<Filter><And><Prefix>esker/</Prefix>{more}</And></Filter>");
    let large = "<ObjectSizeGreaterThan>9</ObjectSizeGreaterThan>";
    for (filter, action, is_harmless, is_tidy) in [
        ("<Filter/>".into(), expire, false, false),
        (under("es"), expire, false, false),
        (under("esker/owners"), expire, false, false),
        (under("esker-old/"), expire, true, false),
        ("<Prefix>logs/</Prefix>".into(), expire, true, false),
        (and("<Tag><Key>a</Key><Value>b</Value></Tag>"), expire, true, false),
        (and(large), expire, false, false),
        (under(""), "<Expiration><Date>2030-01-01T00:00:00Z</Date></Expiration>", false, false),
        (under(""), &to("GLACIER_IR"), true, false),
        (under(""), &(to("STANDARD_IA") + &to("DEEP_ARCHIVE")), false, false),
        (under("esker/"), tidy_all, true, true),
        (under("esker/"), tidy_most, true, false),
        (under("esker/owners"), tidy_all, true, false),
        (and(large), tidy_all, true, false),
    ] {
        for (status, expected) in [("Enabled", (is_harmless, is_tidy)), ("Disabled", (true, false))]
        {
            let xml = format!("<A><Rule><Status>{status}</Status>{filter}{action}</Rule></A>");
            let rules = quick_xml::de::from_str::<Lifecycle>(&xml).unwrap().rule;
            let lifecycle = judge_lifecycle(&rules, "esker/").remove(0);
            let versioning =
                judge_versioning(&Versioning { status: "Enabled".into() }, &rules, "esker/");
            let judged = (lifecycle.next_step.is_none(), versioning.next_step.is_none());
            assert_eq!(judged, expected, "{xml}");
        }
    }
}
