//! The store on DynamoDB.

mod item;

use std::ops::RangeInclusive;
use std::time::Duration;

use async_trait::async_trait;
use aws_config::SdkConfig;
use aws_config::retry::RetryConfig;
use aws_sdk_dynamodb::Client;
use aws_sdk_dynamodb::config::StalledStreamProtectionConfig;
use aws_sdk_dynamodb::operation::put_item::PutItemError;
use aws_sdk_dynamodb::operation::update_item::UpdateItemError;
use aws_sdk_dynamodb::operation::update_item::builders::UpdateItemFluentBuilder;
use aws_sdk_dynamodb::types::{ReturnValue, ReturnValuesOnConditionCheckFailure};
use muster_core::model::job::{Job, JobState};
use muster_core::model::records::{Item, Place, Record, Stored, key as record_key};
use muster_core::time::{Time, seconds};
use muster_core::timing::TABLE_CALL_TIMEOUT;
use muster_engine::error::{CallError, Failure, Result};
use muster_engine::ports::store::{Advance, Lease, Put, Store, leases_in_force};

use self::item::{Attributes, decode, encode, key, number, read_number, text};
use crate::sdk::{call_error, timeouts};

const LEASE_KEY: &str = "lease";

pub struct Dynamo {
    client: Client,
    table: String,
}

/// `Ok` holds the item from before or after an update, whichever the request asked for. `Err` holds the item that
/// failed the update's condition.
type Updated = Result<Attributes, Attributes>;

impl Dynamo {
    pub fn new(sdk: &SdkConfig, table: &str) -> Self {
        let config = aws_sdk_dynamodb::config::Builder::from(sdk)
            .timeout_config(timeouts(TABLE_CALL_TIMEOUT / 2, TABLE_CALL_TIMEOUT))
            // The timeouts above end a stalled call before this protection would.
            .stalled_stream_protection(StalledStreamProtectionConfig::disabled())
            .retry_config(
                // A partition that is throttled has more capacity in the next second.
                RetryConfig::standard()
                    .with_max_attempts(8)
                    .with_initial_backoff(Duration::from_millis(50))
                    .with_max_backoff(seconds(1)),
            );
        Self { client: Client::from_conf(config.build()), table: table.into() }
    }

    fn encode(&self, record: &Record, written_at: Time) -> Result<Attributes> {
        encode(record, written_at)
            .map_err(|error| CallError::new(Failure::Refused, "encode", &self.table, &error.to_string()))
    }

    fn update(&self, forge: &str, sort_key: &str) -> UpdateItemFluentBuilder {
        let request = self.client.update_item().table_name(&self.table).set_key(Some(key(forge, sort_key)));
        request.return_values_on_condition_check_failure(ReturnValuesOnConditionCheckFailure::AllOld)
    }

    async fn send(&self, request: UpdateItemFluentBuilder) -> Result<Updated> {
        match request.send().await {
            Ok(output) => Ok(Ok(output.attributes.unwrap_or_default())),
            Err(error) => match error.as_service_error() {
                Some(UpdateItemError::ConditionalCheckFailedException(failed)) => {
                    Ok(Err(failed.item.clone().unwrap_or_default()))
                }
                _ => Err(call_error("dynamodb:UpdateItem", &self.table, &error)),
            },
        }
    }
}

#[async_trait]
impl Store for Dynamo {
    async fn advance_job(&self, forge: &str, news: &Job, now: Time) -> Result<Advance> {
        let mut request = self.update(forge, &record_key::job(news.id)).return_values(ReturnValue::AllOld);
        let mut assignments = Vec::new();
        for (name, value) in self.encode(&Record::Job(news.clone()), now)? {
            assignments.push(match name.as_str() {
                "first_seen" | "found_by" => format!("#{name} = if_not_exists(#{name}, :{name})"),
                _ => format!("#{name} = :{name}"),
            });
            request = request
                .expression_attribute_names(format!("#{name}"), &name)
                .expression_attribute_values(format!(":{name}"), value);
        }
        // This condition expression makes the same test as `Job::accepts`.
        let mut condition = "attribute_not_exists(#state)".to_owned();
        for earlier in [JobState::Waiting, JobState::Queued, JobState::Running]
            .into_iter()
            .filter(|state| *state < news.state)
            .map(JobState::as_str)
        {
            let first_time =
                if news.state == JobState::Queued { " AND attribute_not_exists(#queued_at)" } else { "" };
            condition += &format!(" OR #state = :{earlier}{first_time}");
            request = request.expression_attribute_values(format!(":{earlier}"), text(earlier));
        }
        let request = request
            .update_expression(format!("SET {} REMOVE doubt ADD version :one", assignments.join(", ")))
            .condition_expression(condition)
            .expression_attribute_values(":one", number(1));
        match self.send(request).await? {
            Ok(old) => {
                Ok(Advance::Applied { was: Job::try_from(decode(old).value).ok().map(|job| job.state) })
            }
            Err(current) => match decode(current) {
                Stored { version, written_at, value: Record::Job(value) } => {
                    Ok(Advance::Refused(Box::new(Stored { version, written_at, value })))
                }
                unreadable => {
                    let item = Stored {
                        version: unreadable.version + 1,
                        written_at: now,
                        value: news.clone().into(),
                    };
                    self.put(forge, item).await.map(|_| Advance::Applied { was: None })
                }
            },
        }
    }

    async fn put(&self, forge: &str, item: Item) -> Result<Put<Item>> {
        // The SDK may repeat a write that got through, and that must not look like losing to another writer.
        let writer = fastrand::u64(..1 << 63);
        let mut attributes = self.encode(&item.value, item.written_at)?;
        attributes.extend(key(forge, &item.key()));
        attributes.extend([("version".into(), number(item.version)), ("writer".into(), number(writer))]);
        let request = self.client.put_item().table_name(&self.table).set_item(Some(attributes));
        let request = match item.version {
            1 => request.condition_expression("attribute_not_exists(version)"),
            version => request
                .condition_expression("version = :replaced")
                .expression_attribute_values(":replaced", number(version - 1)),
        };
        let Err(error) = request
            .return_values_on_condition_check_failure(ReturnValuesOnConditionCheckFailure::AllOld)
            .send()
            .await
        else {
            return Ok(Put::Written(item));
        };
        let Some(PutItemError::ConditionalCheckFailedException(failed)) = error.as_service_error() else {
            return Err(call_error("dynamodb:PutItem", &self.table, &error));
        };
        match failed.item.clone() {
            Some(current) if read_number(&current, "writer") == Some(writer) => Ok(Put::Written(item)),
            current => Ok(Put::Conflict(current.map(decode))),
        }
    }

    async fn get(&self, forge: &str, sort_key: &str) -> Result<Option<Item>> {
        let request = self
            .client
            .get_item()
            .table_name(&self.table)
            .set_key(Some(key(forge, sort_key)))
            .consistent_read(true);
        let output =
            request.send().await.map_err(|error| call_error("dynamodb:GetItem", &self.table, &error))?;
        Ok(output.item.map(decode))
    }

    async fn range(&self, forge: &str, places: RangeInclusive<Place>) -> Result<Vec<Item>> {
        let request = self
            .client
            .query()
            .table_name(&self.table)
            .index_name("shelf")
            .consistent_read(true)
            .key_condition_expression("pk = :forge AND shelf BETWEEN :first AND :last")
            .expression_attribute_values(":forge", text(forge))
            .expression_attribute_values(":first", text(places.start().to_string()))
            .expression_attribute_values(":last", text(places.end().to_string()));
        let mut pages = request.into_paginator().send();
        let mut items = Vec::new();
        while let Some(page) =
            pages.try_next().await.map_err(|error| call_error("dynamodb:Query", &self.table, &error))?
        {
            items.extend(page.items.into_iter().flatten().map(decode));
        }
        Ok(items)
    }

    async fn acquire(&self, forge: &str, holder: u64, now: Time, until: Time) -> Result<Option<Lease>> {
        let ask = |assignments: &str| {
            self.update(forge, LEASE_KEY)
                .update_expression(format!("SET {assignments} ADD marks :one"))
                .expression_attribute_values(":holder", number(holder))
                .expression_attribute_values(":until", number(until.0))
                .expression_attribute_values(":one", number(1))
                .return_values(ReturnValue::AllNew)
        };
        let either = |updated: Updated| updated.unwrap_or_else(|current| current);
        let mut lease = either(
            self.send(ask(
                "holder = if_not_exists(holder, :holder), held_until = if_not_exists(held_until, :until)",
            ))
            .await?,
        );
        let in_force = leases_in_force(now);
        if read_number(&lease, "held_until").is_some_and(|held_until| !in_force.contains(&Time(held_until))) {
            let take_over = ask("holder = :holder, held_until = :until")
                .condition_expression(
                    "attribute_not_exists(holder) OR held_until < :first OR held_until > :last",
                )
                .expression_attribute_values(":first", number(in_force.start().0))
                .expression_attribute_values(":last", number(in_force.end().0));
            lease = either(self.send(take_over).await?);
        }
        Ok(read_number(&lease, "marks")
            .filter(|_| read_number(&lease, "holder") == Some(holder))
            .map(|marks| Lease { holder, marks }))
    }

    async fn release(&self, forge: &str, lease: Lease) -> Result<bool> {
        let request = self
            .update(forge, LEASE_KEY)
            .update_expression("REMOVE holder, held_until")
            .condition_expression("holder = :holder")
            .expression_attribute_values(":holder", number(lease.holder))
            .return_values(ReturnValue::AllNew);
        let after = self.send(request).await?.unwrap_or_else(|current| current);
        Ok(read_number(&after, "marks") != Some(lease.marks))
    }
}
