import { z } from "zod";

export const schema = z.object({ order: z.string(), note: z.string().optional(), repeat_of: z.string().optional() });
