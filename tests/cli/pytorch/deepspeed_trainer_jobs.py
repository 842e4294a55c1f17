"""Hugging Face's Trainer and Accelerate over a DeepSpeed engine."""

import os

import deepspeed_jobs
import torch
from accelerate import Accelerator, DeepSpeedPlugin
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments
