"""A reference implementation of VeinCast's appendix A, with loops and concatenations.

It shares only the weights with the model. Tokens are [M, h, w, d] for one sample.
"""

import math
from itertools import product

import torch
import torch.nn.functional as F

SURFACE_RELATIONS = {"t2m": "tq", "u10": "uz", "v10": "vz", "msl": "zuvt"}
LEARNED = 6


def parse_field(name):
    return (name, None) if name in SURFACE_RELATIONS else (name[0], int(name[1:]))


def get_relation_type(first, second):
    """Return the row of Table 6, counted from 0, or LEARNED."""
    variable_a, level_a = parse_field(first)
    variable_b, level_b = parse_field(second)
    if first == second:
        return 0
    if level_a and level_b and variable_a == variable_b:
        return 1
    if level_a and level_b and abs(math.log(level_a) - math.log(level_b)) < 0.45:
        for relation_type, pairs in (2, ["zu", "zv"]), (3, ["tq"]), (4, ["qu", "qv"]):
            if variable_a + variable_b in pairs or variable_b + variable_a in pairs:
                return relation_type
    if not level_a and level_b and level_b >= 700 and variable_b in SURFACE_RELATIONS[variable_a]:
        return 5
    if not level_b and level_a and level_a >= 700 and variable_a in SURFACE_RELATIONS[variable_b]:
        return 5
    return LEARNED


def soft_clamp(x, limit):
    return limit * torch.tanh(x / limit)


def apply_multi_head_attention(query, key, value, head_count, bias=0):
    """Attend along the second last axis."""
    query, key, value = (x.unflatten(-1, (head_count, -1)).transpose(-2, -3) for x in (query, key, value))
    weights = (query @ key.mT / math.sqrt(query.shape[-1]) + bias).softmax(-1)
    return (weights @ value).transpose(-2, -3).flatten(-2)


def attend_at_each_location(layer, x, memory, bias=0):
    x = x.movedim(0, 2)
    memory = memory.movedim(0, 2)
    output = apply_multi_head_attention(layer.query(x), layer.key(memory), layer.value(memory), layer.heads, bias)
    return layer.out(output).movedim(2, 0)


def apply_concat_linear(layer, index, *parts):
    return layer.linears[index](layer.norms[index](torch.cat(torch.broadcast_tensors(*parts), -1)))


def embed_fourier_features(layer, value, *flags):
    angles = [value * 64 ** (k / 7) for k in range(8)]
    return layer.mlp(torch.tensor([value, *flags, *map(math.sin, angles), *map(math.cos, angles)]))


def embed_metadata(layer, names):
    variables = list(dict.fromkeys(parse_field(name)[0] for name in names))
    rows = []
    for variable, level in map(parse_field, names):
        log_pressure = math.log(level / 1000) if level else 0.0  # eq. 28
        pressure = embed_fourier_features(layer.pressure, log_pressure, float(not level))  # eq. 29
        rows.append(layer.variable.weight[variables.index(variable)] + pressure + layer.surface.weight[int(not level)])
    return torch.stack(rows)[:, None, None]  # eq. 30


def assemble_tokens(tokens, like):
    """Stack a dictionary from (row, column) to [M, d] into the shape of `like`."""
    rows = [torch.stack([tokens[row, column] for column in range(like.shape[2])], 1) for row in range(like.shape[1])]
    return torch.stack(rows, 1)


def is_valid_time(month, hour):
    return 1 <= month <= 12 and 0 <= hour < 24


class LiteralVeinCast:
    """One sample's forward pass."""

    def __init__(self, model, present):
        self.model = model
        self.config = model.config
        self.present = present
        self.names = self.config.fields
        self.is_periodic = self.config.is_periodic
        self.availability_bias = torch.zeros(len(present)).masked_fill(~present, -math.inf)
        self.relation_types = torch.tensor([[get_relation_type(a, b) for b in self.names] for a in self.names])

    def iterate_windows(self, x, shifted):
        """Yield each window's band, its padded coordinates, their mask regions, and its tokens' rows and columns."""
        height, width = self.config.window
        row_count, column_count = x.shape[1:3]
        padded_rows = math.ceil(row_count / height) * height
        padded_columns = math.ceil(column_count / width) * width
        for top, left in product(range(0, padded_rows, height), range(0, padded_columns, width)):
            coordinates = []
            regions = []
            for i, j in product(range(height), range(width)):
                row = top + i - shifted * (height // 2)
                column = left + j - shifted * (width // 2)
                regions.append((row < 0, column < 0 and not self.is_periodic))
                if column < 0:
                    column += column_count if self.is_periodic else padded_columns
                coordinates.append((row % padded_rows, column))
            rows = [min(row, row_count - 1) for row, _ in coordinates]
            columns = [c % column_count if self.is_periodic else min(c, column_count - 1) for _, c in coordinates]
            yield top // height, coordinates, regions, rows, columns

    def apply_graph(self, layer, x):
        """Return the context and the centrality at every token."""
        contexts = {}
        centralities = {}
        dim = x.shape[-1]
        excluded_types = {LEARNED} if self.config.ablation == "static_graph" else set()
        used_types = sorted(set(self.relation_types.flatten().tolist()) - excluded_types)
        for _, coordinates, _, rows, columns in self.iterate_windows(x, False):
            descriptors = x[:, rows, columns].mean(1)  # eq. 33
            scores = layer.query(layer.norm(descriptors)) @ layer.key(layer.norm(descriptors)).T / math.sqrt(dim)
            context = torch.zeros_like(descriptors)
            centrality = torch.zeros(len(x))
            for i in range(len(x)):
                types = {j: int(self.relation_types[i, j]) for j in range(len(x)) if self.present[j]}  # eq. 36
                u = {
                    j: scores[i, j] + layer.type_bias[used_types.index(rho)] + (rho != LEARNED)  # eq. 35
                    for j, rho in types.items()
                    if rho in used_types
                }
                candidates = sorted((j for j in u if types[j] == LEARNED), key=lambda j: -u[j].item())
                sources = [j for j in u if types[j] != LEARNED] + candidates[: self.config.top_k]
                for j in sources:
                    weight = u[j].exp() / sum(u[k].exp() for k in sources)  # eq. 37
                    value = layer.values.weight.split(dim)[used_types.index(types[j])] @ descriptors[j]
                    context[i] += weight * value  # eq. 38
                    centrality[j] += weight / len(x)  # eq. 44
            contexts |= dict.fromkeys(coordinates, context)
            centralities |= dict.fromkeys(coordinates, centrality)
        return assemble_tokens(contexts, x), assemble_tokens(centralities, x)

    def adapt_key(self, block, key, *parts):
        layer = block.adapter
        adapted = layer.key(layer.adapter(F.gelu(apply_concat_linear(layer.hidden, 0, *parts))))  # eqs. 39 and 40
        gate = layer.gate(F.silu(apply_concat_linear(layer.hidden, 1, *parts))).sigmoid()
        gate = gate.repeat_interleave(key.shape[-1] // block.heads, -1)
        return gate * key + (1 - gate) * adapted  # eq. 41

    def convolve_depthwise(self, layer, images):
        """Convolve [M, d, h, w]."""
        images = F.pad(images, (1, 1, 0, 0), "circular" if self.is_periodic else "replicate")
        return F.conv2d(F.pad(images, (0, 0, 1, 1), "replicate"), layer.weight, groups=images.shape[1])

    def apply_earth_block(self, block, x, shifted, static=None):
        height, width = self.config.window
        normalized = block.norm(x)
        contexts = self.apply_graph(block.graph, x)[0] if block.graph else None
        cells = list(product(range(height), range(width)))
        offsets = [[(i - k + height - 1) * (2 * width - 1) + j - m + width - 1 for k, m in cells] for i, j in cells]
        tokens = {}
        for band, coordinates, regions, rows, columns in self.iterate_windows(x, shifted):
            bias = block.relative_bias[:, torch.tensor(offsets)] + block.latitude_bias[band, 0]  # eq. 32
            bias = bias + torch.tensor([[0 if a == b else -math.inf for b in regions] for a in regions])
            window = normalized[:, rows, columns]
            key = block.key(window)
            if block.graph:  # the graph's windows never shift, and each gives one context to all its tokens
                context = contexts[:, rows, columns] if shifted else contexts[:, rows[:1], columns[:1]]
                key = self.adapt_key(block, key, x[:, rows, columns], context, static[:, rows, columns])
            output = apply_multi_head_attention(block.query(window), key, block.value(window), block.heads, bias)
            tokens |= dict(zip(coordinates, output.unbind(1), strict=True))
        x = x + block.out(assemble_tokens(tokens, x))
        return x + block.mlp(x)

    def embed_patches(self, layer, images):
        """Apply a Linear layer to [M, channels, H, W] as a strided convolution."""
        patch = self.config.patch
        images = F.pad(images, (0, -images.shape[3] % patch, 0, -images.shape[2] % patch))
        kernel = layer.weight.unflatten(1, (patch, patch, -1)).permute(0, 3, 1, 2)
        return F.conv2d(images, kernel, layer.bias, stride=patch)

    def apply_stem(self, stem, inputs, field_indices):
        x = self.embed_patches(stem.embed, inputs[field_indices])
        refinement = stem.pointwise(F.gelu(self.convolve_depthwise(stem.depthwise, stem.group_norm(x))).movedim(1, -1))
        missing = ~self.present[field_indices, None, None, None] * stem.missing
        metadata = embed_metadata(stem.metadata, [self.names[index] for index in field_indices])
        return stem.norm(x.movedim(1, -1) + refinement + metadata + missing)  # eq. 31

    def resize_tokens(self, x, like):
        height, width = like.shape[1:3]
        copy_count = 3 if self.is_periodic else 1
        x = x.repeat(1, 1, copy_count, 1).movedim(-1, 1)
        x = F.interpolate(x, (height, copy_count * width), mode="bilinear").movedim(1, -1)
        return x[:, :, width : 2 * width] if self.is_periodic else x

    def merge_patches(self, layer, x):
        x = F.pad(x, (0, 0, 0, x.shape[2] % 2, 0, x.shape[1] % 2))
        return layer.project(torch.cat([x[:, i::2, j::2] for i in (0, 1) for j in (0, 1)], -1))

    def expand_patches(self, layer, fine, coarse):
        return layer.fuse(torch.cat([fine, self.resize_tokens(layer.project(coarse), fine)], -1))

    def initialize_latents(self, static, month, hour):
        layer = self.model.start
        height, width = static.shape[1:3]
        waves = math.sin, math.cos
        locations = []
        for row, column in product(range(height), range(width)):
            pair = [2 * row / max(height - 1, 1) - 1, 2 * column / width - 1]
            locations.append(pair + [wave(math.pi * v * 2**k) for v in pair for wave in waves for k in range(8)])
        time = layer.unknown_time
        if is_valid_time(month, hour):
            phases = (month - 1) / 12, hour / 24
            features = [wave(math.tau * k * phase) for phase in phases for wave in waves for k in range(1, 9)]
            time = layer.calendar(torch.tensor(features))
        geography = layer.geography(torch.tensor(locations)).view(height, width, -1)
        lead = embed_fourier_features(layer.lead, self.config.step_hours / 24)
        return layer.slots[:, None] + layer.static(static) + geography + lead + time  # eq. 42

    def fuse_fields(self, z, x):
        layer = self.model.pool
        bias = self.availability_bias
        if self.config.ablation not in ("no_graph", "no_gc_fusion"):
            context, centrality = self.apply_graph(self.model.low_blocks[-1].graph, x)
            x = torch.cat([x, context], -1)
            centrality_bias = layer.centrality(centrality.clamp(min=1e-4).log()[..., None])  # eq. 45, [M, h, w, Z]
            bias = bias + centrality_bias.permute(1, 2, 3, 0)[:, :, None]
        x = layer.enrich(layer.field_norm(x)).movedim(0, 2)  # eq. 43
        query = layer.query(layer.latent_norm(z)).movedim(0, 2)
        output = apply_multi_head_attention(query, layer.key(x), layer.value(x), layer.heads, bias)  # eqs. 46 and 47
        return z + layer.out(output).movedim(2, 0)

    def apply_fusion_blocks(self, blocks, z):
        for index, block in enumerate(blocks):  # eq. 48
            z = self.apply_earth_block(block.spatial, z, index % 2)
            z = z + attend_at_each_location(block.attention, block.norm(z), block.norm(z))
            z = z + block.mlp(z)
        return z

    def read_latents(self, layer, limit, x, z, metadata):
        """Return the attention output (eq. 49 or 56) and its gate (eq. 50 or 57)."""
        update = attend_at_each_location(layer.attention, layer.norm(x), layer.latent_norm(z))
        if self.config.ablation == "fixed_gates":
            return update, limit / 2
        logits = layer.gate.out(F.silu(apply_concat_linear(layer.gate.hidden, 0, x, update, metadata)))
        return update, limit * logits.sigmoid()

    def query_fields(self, layer, x):
        lead = embed_fourier_features(layer.lead, self.config.step_hours / 24)
        queries = embed_metadata(layer.metadata, self.names) + lead  # eq. 52
        hidden = queries + x[self.present].mean(0)  # eq. 53
        prior = torch.zeros(self.relation_types.shape)
        for (i, a), (m, b) in product(enumerate(self.names), repeat=2):  # eq. 54
            relation_type = get_relation_type(a, b)
            vertical = 1.5 - abs(math.log(parse_field(a)[1] / parse_field(b)[1])) if relation_type == 1 else None
            prior[i, m] = [2.0, vertical, 0.75, 0.75, 0.75, 0.75, -2.0][relation_type]
        bias = prior + self.availability_bias
        hidden = hidden + attend_at_each_location(layer.attention, layer.norm(hidden), x, bias)  # eq. 55
        return hidden + layer.mlp(hidden), queries

    def __call__(self, x, static, calendar):
        model = self.model
        field_count, row_count, column_count = x.shape
        x = x.masked_fill(~self.present[:, None, None], 0)

        tokens = {}
        upper_air = [index for index, name in enumerate(self.names) if name not in SURFACE_RELATIONS]
        surface = [index for index, name in enumerate(self.names) if name in SURFACE_RELATIONS]
        for stem, field_indices in zip(model.stems, filter(None, (upper_air, surface)), strict=True):
            tokens |= dict(zip(field_indices, self.apply_stem(stem, x[:, None], field_indices), strict=True))
        angles = (torch.tensor(degrees).deg2rad() for degrees in (self.config.latitudes, self.config.longitudes))
        latitude, longitude = torch.meshgrid(*angles, indexing="ij")
        static = torch.stack([*static, latitude.sin(), longitude.sin(), latitude.cos(), longitude.cos()])
        static = self.embed_patches(model.static_high, static[None]).movedim(1, -1)
        high = torch.stack([tokens[index] for index in range(field_count)]) + static
        for index, block in enumerate(model.high_blocks):
            high = self.apply_earth_block(block, high, index % 2, static)
        low = self.merge_patches(model.merge, high)
        static = model.static_low[1](self.resize_tokens(static, low))
        low = low + static
        for index, block in enumerate(model.low_blocks):
            low = self.apply_earth_block(block, low, index % 2, static)

        if self.config.ablation == "wide":
            low, _ = self.query_fields(model.low_query, low)
        else:
            backbone = model.backbone
            z = self.fuse_fields(self.initialize_latents(static, *calendar.tolist()), low)
            skip = self.apply_fusion_blocks(backbone.down, z)
            z = self.apply_fusion_blocks(backbone.bottleneck, self.merge_patches(backbone.merge, skip))
            z = backbone.norm(self.apply_fusion_blocks(backbone.up, self.expand_patches(backbone.expand, skip, z)))
            metadata = embed_metadata(model.low_query.metadata, self.names)
            update, alpha = self.read_latents(model.feedback, 0.25, low, z, metadata)
            low, queries = self.query_fields(model.low_query, low + alpha * update)  # eq. 51
            update, beta = self.read_latents(model.reader, 0.5, low, z, queries)
            low = (1 - beta) * low + beta * update  # eq. 58
        high = self.expand_patches(model.expand, self.query_fields(model.high_query, high)[0], low)
        for index, block in enumerate(model.decoder):
            high = self.apply_earth_block(block, high, index % 2)

        raw = F.pixel_shuffle(model.recovery.project(high).movedim(-1, 1), self.config.patch)
        raw = raw[:, 0, :row_count, :column_count]
        variables = list(dict.fromkeys(parse_field(name)[0] for name in self.names))
        a, c = model.recovery.affine[:, [variables.index(parse_field(name)[0]) for name in self.names]]
        update = (1 + 0.25 * a.tanh()) * soft_clamp(raw, 8) + 0.25 * c.tanh()  # eqs. 59 and 60
        return soft_clamp(x + 0.25 * update, 12)  # eq. 61


def compute_literal_forward(model, x, static, present, calendar):
    return torch.stack([LiteralVeinCast(model, present[b])(x[b], static, calendar[b]) for b in range(len(x))])
