// Compiles every step for the including file's instruction set, as the Variant named VARIANT.
#pragma once

#include "attention.h"
#include "embedding.h"
#include "experts.h"
#include "heads.h"
#include "linear.h"
#include "logits.h"
#include "recurrent.h"
#include "state_space.h"

const Variant VARIANT = {normalize, prepare_row, multiply_panel, store_head, attend, embed, reduce_logits,
                         convolve,  advance,     scan,           sigmoid,    route,  mix,   multiply_head};
