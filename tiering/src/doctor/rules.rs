//! Finds lifecycle and versioning rules that would delete or archive Esker's objects, or keep
//! deleted objects for ever.

use serde::Deserialize;
use serde::de::{DeserializeOwned, IgnoredAny};

use super::finding::Finding;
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
    /// The older way to limit a rule, from before S3 had filters.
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

/// An expiration with neither field only clears delete markers.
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
enum Coverage {
    None,
    Some,
    All,
}

impl Rule {
    fn coverage(&self, folder: &str) -> Coverage {
        let filter = self.filter.and.as_deref().unwrap_or(&self.filter);
        let prefix = if filter.prefix.is_empty() { &self.prefix } else { &filter.prefix };
        let is_for_any_size =
            filter.object_size_greater_than == 0 && filter.object_size_less_than == 0;
        // Esker tags no object, so a rule that filters by tag never applies.
        if self.status != "Enabled" || !filter.tag.is_empty() {
            Coverage::None
        } else if folder.starts_with(prefix) && is_for_any_size {
            Coverage::All
        } else if folder.starts_with(prefix) || prefix.starts_with(folder) {
            Coverage::Some
        } else {
            Coverage::None
        }
    }

    fn destructive_action(&self) -> Option<String> {
        let mut classes = self.transition.iter().map(|transition| &*transition.storage_class);
        match &self.expiration {
            Expiration { days: Some(days), .. } => Some(format!("deletes objects at day {days}")),
            Expiration { date: Some(date), .. } => Some(format!("deletes objects from {date} on")),
            _ => classes
                .find(|class| ARCHIVE_CLASSES.contains(class))
                .map(|class| format!("moves objects to {class}, where they cannot be read")),
        }
    }

    /// Esker writes each key once, so a rule that keeps even one old version of each key keeps
    /// every deleted object.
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
    let versioning = match versioning {
        Ok(versioning) => check_versioning(&versioning, rules, &folder),
        Err(warning) => warning,
    };
    let mut findings = match lifecycle {
        Ok(lifecycle) => check_lifecycle(&lifecycle.rule, &folder),
        Err(warning) => vec![warning],
    };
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

fn check_lifecycle(rules: &[Rule], folder: &str) -> Vec<Finding> {
    let warn = |rule: &Rule| {
        Some(Finding::warning(
            "lifecycle",
            format!("the rule {:?} {}", rule.id, rule.destructive_action()?),
            "keep that rule off this prefix, and let each topic's retention.ms delete".into(),
        ))
    };
    let applied = rules.iter().filter(|rule| rule.coverage(folder) != Coverage::None);
    let mut findings: Vec<_> = applied.filter_map(warn).collect();
    if findings.is_empty() {
        findings.push(Finding::ok("lifecycle", "no rule deletes or archives these objects"));
    }
    findings
}

fn check_versioning(versioning: &Versioning, rules: &[Rule], folder: &str) -> Finding {
    let expires_old_versions =
        |rule: &Rule| rule.coverage(folder) == Coverage::All && rule.expires_every_old_version();
    if versioning.status != "Enabled" {
        Finding::ok("versioning", "it is off")
    } else if rules.iter().any(expires_old_versions) {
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
fn only_rules_that_cover_the_prefix_are_reported() {
    let expire = "<Expiration><Days>30</Days></Expiration>";
    let noncurrent = "<NoncurrentVersionExpiration><NoncurrentDays>1</NoncurrentDays>";
    let expire_all_versions = &format!("{noncurrent}</NoncurrentVersionExpiration>");
    let keep_one = "<NewerNoncurrentVersions>1</NewerNoncurrentVersions>";
    let keep_one_version = &format!("{noncurrent}{keep_one}</NoncurrentVersionExpiration>");
    let to = |class| format!("<Transition><StorageClass>{class}</StorageClass></Transition>");
    let under = |prefix| format!("<Filter><Prefix>{prefix}</Prefix></Filter>");
    let and = |more| format!("<Filter><And><Prefix>esker/</Prefix>{more}</And></Filter>");
    let large = "<ObjectSizeGreaterThan>9</ObjectSizeGreaterThan>";
    for (filter, action, is_harmless, expires_old_versions) in [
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
        (under("esker/"), expire_all_versions, true, true),
        (under("esker/"), keep_one_version, true, false),
        (under("esker/owners"), expire_all_versions, true, false),
        (and(large), expire_all_versions, true, false),
    ] {
        for (status, expected) in
            [("Enabled", (is_harmless, expires_old_versions)), ("Disabled", (true, false))]
        {
            let xml = format!("<A><Rule><Status>{status}</Status>{filter}{action}</Rule></A>");
            let rules = quick_xml::de::from_str::<Lifecycle>(&xml).unwrap().rule;
            let lifecycle = check_lifecycle(&rules, "esker/").remove(0);
            let versioning =
                check_versioning(&Versioning { status: "Enabled".into() }, &rules, "esker/");
            let judged = (lifecycle.next_step.is_none(), versioning.next_step.is_none());
            assert_eq!(judged, expected, "{xml}");
        }
    }
}
